-- The operations that only read. Only `states` and `outcome` take longer for a larger job.

local function summary(id)
  local job = find_job(id)
  if job and not job.ended then
    job.rows, job.nbytes, job.running = progress(job, tickets_of(job))
  end
  return job
end

local function list(items)
  return #items > 0 and items
end

function operations.job(given)
  return summary(given.job) or false
end

-- The active jobs and then the ended ones, each newest first.
function operations.jobs(given)
  local active = call('ZCARD', ACTIVE)
  local ids = call('ZREVRANGEBYSCORE', ACTIVE, '+inf', '-inf', 'LIMIT', given.offset, given.limit or -1)
  local oldest, jobs = now - KEEP_SECONDS, {}
  if given.limit then
    local offset, limit = math.max(given.offset - active, 0), given.limit - #ids
    for _, id in ipairs(call('ZREVRANGEBYSCORE', ENDED, '+inf', oldest, 'LIMIT', offset, limit)) do
      table.insert(ids, id)
    end
  end
  for _, id in ipairs(ids) do
    jobs[#jobs + 1] = summary(id)
  end
  return { jobs = list(jobs) or nil, active = active, total = active + call('ZCOUNT', ENDED, oldest, '+inf') }
end

function operations.part(given)
  return call('GET', key(given.job, given.part))
end

function operations.samples(given)
  local found = {}
  for i, sample in ipairs(call('LRANGE', key(given.job, 'samples'), 0, -1)) do
    found[i] = cjson.decode(sample)
  end
  return list(found)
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
      if ticket.state == 'running' and ticket.due > now then
        table.insert(found, { id, ticket, now - ticket.started })
      end
    end
  end
  return list(found)
end

function operations.causes(given)
  local flat, found = call('ZREVRANGE', key(given.job, 'causes'), 0, given.limit - 1, 'WITHSCORES'), {}
  for i = 1, #flat, 2 do
    local files = cjson.decode(call('HGET', key(given.job, 'examples'), flat[i]))
    table.insert(found, { cause = flat[i], count = flat[i + 1], files = files })
  end
  return list(found)
end

function operations.workers()
  return live_workers()
end

return cjson.encode(operations[ARGV[1]](cjson.decode(ARGV[2])) or cjson.null)
