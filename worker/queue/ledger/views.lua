-- The operations that only read. With no worker left nothing reconciles, so they judge leases by the clock.

local IDLE_SECONDS = 1 -- A job may run nothing for this long, between two units, and keep its rate.

local function summary(id)
  local job = find_job(id)
  if job and not job.ended then
    job.rows, job.nbytes, job.running = progress(job, tickets_of(job))
    local is_idle = job.running == 0 and now - (job.worked or 0) > IDLE_SECONDS
    if is_idle or job.stage ~= job.counted or now - job.measured > RATE_SECONDS then
      job.rate = 0
    end
  end
  return job
end

local function decoded(texts)
  local found = {}
  for i, text in ipairs(texts) do
    found[i] = cjson.decode(text)
  end
  return found
end

function operations.job(given)
  return summary(given.job) or false
end

-- The active jobs and then the ended ones, each newest first. With no limit, only the active ones.
local function ids_from(offset, limit)
  local ids = call('ZREVRANGEBYSCORE', ACTIVE, '+inf', '-inf', 'LIMIT', offset, limit or -1)
  if limit then
    offset = math.max(offset - call('ZCARD', ACTIVE), 0)
    for _, id in ipairs(call('ZREVRANGEBYSCORE', ENDED, '+inf', now - KEEP_SECONDS, 'LIMIT', offset, limit - #ids)) do
      table.insert(ids, id)
    end
  end
  return ids
end

function operations.jobs(given)
  local jobs = {}
  for _, id in ipairs(given.ids or ids_from(given.offset, given.limit)) do
    jobs[#jobs + 1] = summary(id)
  end
  return list(jobs)
end

function operations.count_jobs(given)
  local counts = {}
  for _, state in ipairs(given.states) do
    counts[state] = call('ZCOUNT', ended_as(state), now - KEEP_SECONDS, '+inf')
  end
  for _, id in ipairs(call('ZRANGE', ACTIVE, 0, -1)) do
    local state = call('HGET', key(id), 'state')
    if state then
      counts[state] = counts[state] + 1
    end
  end
  return counts
end

-- For a stretch of the jobs: the id, the state, and the other fields that a search looks in.
function operations.index(given)
  local found = {}
  for _, id in ipairs(ids_from(given.offset, given.limit)) do
    local fields = call('HMGET', key(id), 'id', 'state', 'output', 'inputs', 'action', 'queue', 'target', 'sink')
    found[#found + 1] = fields[1] and fields or nil
  end
  return list(found)
end

-- A job's figures, plan and map, read in one step so that they agree.
function operations.figures(given)
  local running = {}
  for _, ticket in pairs(tickets_of({ id = given.job })) do
    running[#running + 1] = is_running(ticket) and ticket.index or nil
  end
  return {
    status = summary(given.job),
    plan = call('GET', key(given.job, 'plan')) or nil,
    letters = call('GET', key(given.job, 'states')) or nil,
    running = list(running) or nil,
  }
end

function operations.text(given)
  return call('GET', key(given.job, given.suffix))
end

function operations.series(given)
  return list(decoded(call('LRANGE', key(given.job, given.suffix), 0, -1)))
end

function operations.events(given)
  local events = decoded(call('ZRANGE', key(given.job, 'events'), 0, -1))
  for _, death in ipairs(deaths_among(tickets_of({ id = given.job }))) do
    table.insert(events, death)
  end
  return list(events)
end

function operations.slowest(given)
  local flat, found = call('ZREVRANGE', key(given.job, 'slowest'), 0, -1, 'WITHSCORES'), {}
  for i = 1, #flat, 2 do
    table.insert(found, { given.job, cjson.decode(flat[i]), flat[i + 1] })
  end
  return list(found)
end

function operations.running(given)
  local found = {}
  for _, id in ipairs(given.job and { given.job } or call('ZRANGE', ACTIVE, 0, -1)) do
    for _, ticket in pairs(tickets_of({ id = id })) do
      if is_running(ticket) then
        table.insert(found, { id, ticket, now - ticket.started })
      end
    end
  end
  return list(found)
end

function operations.workers()
  return live_workers()
end

function operations.lost_workers()
  local found = {}
  for _, hash in ipairs({ WORKERS, LOST }) do
    for _, worker in pairs(read_hash(hash, cjson.decode)) do
      found[#found + 1] = worker.due <= now and worker.due > now - LOST_SECONDS and worker or nil
    end
  end
  return list(found)
end

return cjson.encode(operations[ARGV[1]](cjson.decode(ARGV[2])) or cjson.null)
