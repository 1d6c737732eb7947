-- Tickets, and the helpers that every operation shares.
--
-- A job's units wait in a list. A few at a time get a ticket, which is `queued` while a Celery message for
-- it is on its way, `running` under a lease, or `delayed` before a retry. A ticket whose `due` time passes
-- is sent again. A message can only claim a queued ticket, so duplicates do nothing.

local ACTIVE, ENDED, WORKERS = PREFIX .. 'active', PREFIX .. 'ended', PREFIX .. 'workers'
local SLOTS, WINDOWS = PREFIX .. 'slots', PREFIX .. 'windows'
-- The suffixes of a job's keys, by how long they last:
-- to its run's end, to its next run, through a resume, and always.
local WORKING_KEYS = { 'tickets', 'waiting' }
local RUN_KEYS = { 'outcome', 'samples', 'stages', 'failed', 'cause_counts', 'cause_numbers', 'cause_texts' }
local PLAN_KEYS = { 'plan', 'states', 'slowest' }
local JOB_KEYS = { 'events' }
local KEEP_SECONDS = 7 * 24 * 3600
local SMALLEST_WINDOW = 2

local now = clock[1] + math.floor(clock[2] / 1000) / 1000
local operations = {}

local function key(id, suffix)
  return PREFIX .. 'job:' .. id .. (suffix and ':' .. suffix or '')
end

-- The ended jobs that are in one state. `ENDED` has them all.
local function ended_as(state)
  return ENDED .. ':' .. state
end

local function read_hash(name, decode)
  local flat, hash = call('HGETALL', name), {}
  for i = 1, #flat, 2 do
    hash[flat[i]] = decode and decode(flat[i + 1]) or flat[i + 1]
  end
  return hash
end

-- An empty table would be encoded as an object, so it is answered as null.
local function list(items)
  return #items > 0 and items
end

local function find_job(id)
  local job = read_hash(key(id))
  return job.run and job
end

local function update(job, fields)
  local flat = {}
  for name, value in pairs(fields) do
    job[name] = value
    table.insert(flat, name)
    table.insert(flat, value)
  end
  call('HSET', key(job.id), unpack(flat))
end

local function tickets_of(job)
  return read_hash(key(job.id, 'tickets'), cjson.decode)
end

local function find_ticket(job, unit_id)
  local stored = call('HGET', key(job.id, 'tickets'), unit_id)
  return stored and cjson.decode(stored)
end

local function save(job, ticket)
  call('HSET', key(job.id, 'tickets'), ticket.id, cjson.encode(ticket))
end

local function is_running(ticket)
  return ticket.state == 'running' and ticket.due > now
end

local function send(job, ticket, is_urgent)
  ticket.state, ticket.due, ticket.holder = 'queued', nil, nil
  save(job, ticket)
  update(job, { queued = job.queued + 1 })
  push_message(job, ticket, is_urgent)
end

local function send_next(job, is_urgent)
  local entry = call('LPOP', key(job.id, 'waiting'))
  if entry then
    local index, unit = unpack(cjson.decode(entry))
    local ticket = { id = unit[2], task = unit[1], entry = entry, index = index >= 0 and index or nil }
    send(job, ticket, is_urgent)
  end
  return entry
end

-- Send the unit that asks storage what is due.
local function send_advance(job, is_urgent)
  send(job, { id = 'advance', task = 'advance' }, is_urgent)
end

-- Send units until the job has its share of waiting messages or, if none are left, ask what is due next.
local function fill_window(job)
  local window = tonumber(call('HGET', WINDOWS, job.queue)) or SMALLEST_WINDOW
  while tonumber(job.queued) < window and send_next(job) do
  end
  if call('EXISTS', key(job.id, 'tickets'), key(job.id, 'waiting')) == 0 then
    send_advance(job, true)
  end
end

local function on_keys(command, id, suffixes, ...)
  for _, suffix in ipairs(suffixes) do
    call(command, key(id, suffix), ...)
  end
end

-- The job's rows and bytes, with those of the units that are still running, and how many those are.
local function progress(job, tickets)
  local rows, nbytes, running = tonumber(job.rows), tonumber(job.nbytes), 0
  for _, ticket in pairs(tickets) do
    if is_running(ticket) then
      rows, nbytes, running = rows + ticket.rows, nbytes + ticket.nbytes, running + 1
    end
  end
  return rows, math.min(nbytes, tonumber(job.total_bytes)), running
end
