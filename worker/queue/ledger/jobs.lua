-- The life of a job and of its units.

local MOST_SLOWEST, MOST_EXAMPLES = 20, 20

function operations.add(given)
  local job = given.job
  local known = find_job(job.id)
  if known and not given.replace and not (known.ended and known.run < job.run) then
    return false
  end
  call('DEL', key(job.id))
  delete_parts(job.id, WORKING_PARTS)
  delete_parts(job.id, KEPT_PARTS)
  job.submitted = job.submitted or now
  update(job, job)
  update(job, { state = 'queued', stage = 'list', queued = 0, rows = 0, nbytes = 0, total_bytes = 0 })
  call('ZREM', ENDED, job.id)
  call('ZADD', ACTIVE, job.submitted, job.id)
  send_advance(job)
  return true
end

function operations.claim(given)
  local job = find_job(given.job)
  local ticket = job and find_ticket(job, given.unit)
  if not ticket or ticket.state ~= 'queued' then
    return false
  end
  ticket.state, ticket.holder, ticket.worker = 'running', given.holder, given.worker
  ticket.started, ticket.due, ticket.rows, ticket.nbytes = now, now + given.lease, 0, 0
  save(job, ticket)
  mark(job, ticket, 'r')
  update(job, { queued = job.queued - 1, state = 'running', started = job.started or now })
  fill_window(job)
  local slots = tonumber(call('HGET', SLOTS, job.queue)) or 1
  return { job = job, ticket = ticket, holder = given.holder, slots = slots }
end

-- An operation that only a ticket's holder may do. The answer says how the caller stands.
local function as_holder(operation)
  return function(given)
    local job = find_job(given.job)
    if job and (job.ended or job.run ~= given.run) then
      return 'over'
    end
    local ticket = job and find_ticket(job, given.unit)
    if not ticket or ticket.holder ~= given.holder then
      return 'lapsed'
    end
    operation(job, ticket, given)
    return 'held'
  end
end

operations.renew = as_holder(function(job, ticket, given)
  ticket.due, ticket.rows, ticket.nbytes = now + given.lease, given.rows, given.nbytes
  save(job, ticket)
end)

operations.retry = as_holder(function(job, ticket, given)
  ticket.attempts, ticket.lost_to = given.attempts, given.lost_to
  update(job, { message = given.message })
  if given.delay == 0 then
    return send(job, ticket, true)
  end
  ticket.state, ticket.due, ticket.holder = 'delayed', now + given.delay, nil
  save(job, ticket)
  mark(job, ticket, 'w')
end)

operations.finish = as_holder(function(job, ticket, given)
  call('HDEL', key(job.id, 'tickets'), ticket.id)
  mark(job, ticket, given.has_failed and 'f' or 'd')
  if ticket.index then
    update(job, { units_done = job.units_done + 1, rows = job.rows + given.rows, nbytes = job.nbytes + given.nbytes })
  end
  if ticket.attempts then
    update(job, { message = '' })
  end
  if ticket.task == 'convert' then
    ticket.rows, ticket.nbytes = given.rows, given.nbytes
    call('ZADD', key(job.id, 'slowest'), now - ticket.started, cjson.encode(ticket))
    call('ZREMRANGEBYRANK', key(job.id, 'slowest'), 0, -MOST_SLOWEST - 1)
  end
  fill_window(job)
end)

-- Start on the units that are due, which the caller has put in the list `given.units`.
operations.begin = as_holder(function(job, ticket, given)
  call('HDEL', key(job.id, 'tickets'), ticket.id)
  if call('PERSIST', given.units) == 1 then
    call('RENAME', given.units, key(job.id, 'waiting'))
  end
  update(job, { stage = given.stage, message = '' })
  if given.round then
    local done = given.round.units_done
    update(job, given.round)
    update(job, { measured = now, measured_bytes = job.nbytes })
    call('SET', key(job.id, 'states'), string.rep('d', done) .. string.rep('w', job.units - done))
  end
  if given.plan then
    call('SET', key(job.id, 'plan'), given.plan)
  end
  send_next(job, true) -- Ahead of other jobs, so that a small job waits its turn once and not at each step.
  fill_window(job)
end)

operations.record_failures = as_holder(function(job, _, given)
  for _, failure in ipairs(given.failures) do
    if call('SADD', key(job.id, 'failed'), failure.file) == 1 then
      call('HINCRBY', key(job.id), 'failed_files', 1)
      if tonumber(call('ZINCRBY', key(job.id, 'causes'), 1, failure.cause)) <= MOST_EXAMPLES then
        local files = cjson.decode(call('HGET', key(job.id, 'examples'), failure.cause) or '[]')
        table.insert(files, failure.file)
        call('HSET', key(job.id, 'examples'), failure.cause, cjson.encode(files))
      end
    end
  end
end)

local function conclude(job, given)
  for _, ticket in pairs(tickets_of(job)) do
    mark(job, ticket, 'w')
  end
  local seconds = now - (job.started or now)
  update(job, { ended = now, queued = 0, rate = seconds > 0 and job.nbytes / seconds or 0 })
  update(job, given.totals)
  call('SET', key(job.id, 'outcome'), given.outcome)
  delete_parts(job.id, WORKING_PARTS)
  call('EXPIRE', key(job.id), KEEP_SECONDS)
  for _, part in ipairs(KEPT_PARTS) do
    call('EXPIRE', key(job.id, part), KEEP_SECONDS)
  end
  call('ZREM', ACTIVE, job.id)
  call('ZADD', ENDED, now, job.id)
  call('ZREMRANGEBYSCORE', ENDED, 0, now - KEEP_SECONDS)
  call('EXPIRE', ENDED, KEEP_SECONDS)
end

operations.conclude = as_holder(function(job, _, given)
  conclude(job, given)
end)

-- End a job as cancelled. Returns false, and changes nothing, while its commit may be under way.
function operations.cancel(given)
  local job = find_job(given.job)
  if job and not job.ended then
    local _, _, running = progress(job, tickets_of(job))
    if job.stage == 'commit' and running > 0 then
      return false
    end
    conclude(job, given)
  end
  return true
end
