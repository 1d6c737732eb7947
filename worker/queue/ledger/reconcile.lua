-- The reconciler. Every worker calls it at each tick, and one call a tick does the work.

local RECONCILED = PREFIX .. 'reconciled'
local MOST_SAMPLES = 240
local RATE_SECONDS = 5 -- About how far back a job's rate looks.

local function live_workers()
  local live = {}
  for name, worker in pairs(read_hash(WORKERS, cjson.decode)) do
    live[name] = worker.due > now and worker or nil
  end
  return live
end

-- The jobs of a queue share about one message per slot, so that a newcomer waits for about one unit.
local function size_windows(jobs)
  local live, slots, sharing = live_workers(), {}, {}
  for _, name in ipairs(call('HKEYS', WORKERS)) do
    if not live[name] then
      note_lost(cjson.decode(call('HGET', WORKERS, name)))
    end
  end
  for _, worker in pairs(live) do
    for _, queue in ipairs(worker.queues) do
      slots[queue] = (slots[queue] or 0) + worker.slots
    end
  end
  for _, job in ipairs(jobs) do
    sharing[job.queue] = (sharing[job.queue] or 0) + 1
  end
  call('DEL', SLOTS, WINDOWS)
  for queue, count in pairs(slots) do
    call('HSET', SLOTS, queue, count)
    call('HSET', WINDOWS, queue, math.max(SMALLEST_WINDOW, math.ceil(count / (sharing[queue] or 1))))
  end
end

-- Send again each ticket whose message is lost, whose lease has run out, or whose delay is over.
local function resend_overdue(job, tickets, messages, grace, is_after_gap)
  local queued = 0
  for _, ticket in pairs(tickets) do
    if ticket.state == 'queued' and not ticket.due and not messages[job.id .. '-' .. ticket.id] then
      ticket.due = now + grace -- It is lost, or a worker has taken it and is about to claim it.
      save(job, ticket)
    elseif ticket.state == 'running' and is_after_gap then
      ticket.due = math.max(ticket.due, now + grace) -- Redis was away, so no lease could be renewed.
      save(job, ticket)
    elseif ticket.due and ticket.due <= now then
      log_deaths(job, { ticket })
      ticket.deaths = (ticket.deaths or 0) + (ticket.state == 'running' and 1 or 0)
      send(job, ticket, true)
    end
    queued = queued + (ticket.state == 'queued' and 1 or 0)
  end
  update(job, { queued = queued })
end

-- When the samples are full, every other one is dropped and the next come half as often.
local function add_sample(job, rows, nbytes)
  local samples, step = key(job.id, 'samples'), tonumber(job.sample_step) or 0.5
  if now - (job.sampled or 0) < step then
    return
  end
  if call('RPUSH', samples, cjson.encode({ now, rows, nbytes })) > MOST_SAMPLES then
    local all = call('LRANGE', samples, 0, -1)
    call('DEL', samples)
    for i = 1, #all, 2 do
      call('RPUSH', samples, all[i])
    end
    step = (now - cjson.decode(all[1])[1]) / MOST_SAMPLES * 2
  end
  update(job, { sampled = now, sample_step = step })
end

-- Update a job's rate, which is a moving average, and its samples.
local function measure(job, tickets)
  local rows, nbytes = progress(job, tickets)
  local seconds = now - job.measured
  if seconds > 0 then
    local rate = math.max(nbytes - job.measured_bytes, 0) / seconds
    local memory = job.rate and math.exp(-seconds / RATE_SECONDS) or 0
    update(job, { rate = rate * (1 - memory) + (job.rate or 0) * memory, measured = now, measured_bytes = nbytes })
    add_sample(job, rows, nbytes)
  end
end

local function reconcile(grace, is_after_gap)
  local jobs, messages = {}, {}
  for _, id in ipairs(call('ZRANGE', ACTIVE, 0, -1)) do
    local job = find_job(id)
    if job then
      table.insert(jobs, job)
    else
      call('ZREM', ACTIVE, id)
    end
  end
  size_windows(jobs)
  for _, job in ipairs(jobs) do
    local tickets = tickets_of(job)
    messages[job.queue] = messages[job.queue] or messages_in(job.queue)
    resend_overdue(job, tickets, messages[job.queue], grace, is_after_gap)
    fill_window(job)
    if job.stage == job.counted then
      measure(job, tickets)
    end
  end
end

-- Record that a worker is alive, reconcile if that is due, and return the run of each active job.
function operations.tick(given)
  local worker = given.worker
  worker.seen, worker.due = now, now + given.lease
  call('HDEL', LOST, worker.name)
  local is_new = call('HSET', WORKERS, worker.name, cjson.encode(worker)) == 1
  local gap, grace = now - (call('GET', RECONCILED) or 0), given.lease / 4
  if is_new or math.abs(gap) >= given.interval * 0.9 then
    call('SET', RECONCILED, now, 'EX', KEEP_SECONDS)
    reconcile(grace, gap > given.lease / 2)
  end
  local runs = {}
  for _, id in ipairs(call('ZRANGE', ACTIVE, 0, -1)) do
    runs[id] = call('HGET', key(id), 'run') or nil
  end
  return runs
end

function operations.leave(given)
  call('HDEL', LOST, given.worker)
  return call('HDEL', WORKERS, given.worker)
end
