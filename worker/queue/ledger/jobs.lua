-- The life of a job and of its units.

local MOST_SLOWEST = 20
local NO_FIGURES = {
  counted = '', units = 0, units_done = 0, rows = 0, nbytes = 0, total_bytes = 0,
  kept_parts = 0, kept_rows = 0, kept_bytes = 0,
}

-- A resumed job shows the plan and the figures of its last run until it has new ones.
local function carry_over(job, known)
  local is_carried = known and job.is_resumed
  for name, nothing in pairs(NO_FIGURES) do
    job[name] = is_carried and known[name] or nothing
  end
  if known then
    log_deaths(known, tickets_of(known))
    call('ZREM', ENDED, job.id)
    call('ZREM', ended_as(known.state), job.id)
  end
  call('DEL', key(job.id))
  on_keys('UNLINK', job.id, WORKING_KEYS)
  on_keys('UNLINK', job.id, RUN_KEYS)
  on_keys(is_carried and 'PERSIST' or 'UNLINK', job.id, PLAN_KEYS)
  on_keys('PERSIST', job.id, JOB_KEYS)
end

local function start_run(job, known, entry)
  carry_over(job, known)
  log_event(job, entry)
  job.submitted, job.is_resumed = job.submitted or now, job.is_resumed and 1
  job.state, job.stage, job.queued, job.worked_bytes = 'queued', 'list', 0, 0
  update(job, job)
  call('ZADD', ACTIVE, job.submitted, job.id)
  send_advance(job)
end

function operations.add(given)
  local job = given.job
  local known = find_job(job.id)
  if known and not given.replace and not (known.ended and known.run < job.run) then
    return false
  end
  local kind = not given.replace and 'restored' or job.is_resumed and 'resumed' or 'submitted'
  start_run(job, known, event(kind, given.by))
  return true
end

function operations.claim(given)
  local job = find_job(given.job)
  local ticket = job and find_ticket(job, given.unit)
  if not ticket or ticket.state ~= 'queued' then
    return false
  end
  ticket.state, ticket.holder, ticket.worker = 'running', given.holder, given.worker
  ticket.started, ticket.seen, ticket.due, ticket.rows, ticket.nbytes = now, now, now + given.lease, 0, 0
  save(job, ticket)
  update(job, { queued = job.queued - 1, state = 'running', started = job.started or now })
  fill_window(job)
  local slots = tonumber(call('HGET', SLOTS, job.queue)) or 1
  return { job = job, ticket = ticket, holder = given.holder, slots = slots, stage = job.stage }
end

-- An operation that only a ticket's holder may do. The answer says how the caller stands.
local function as_holder(operation, find)
  return function(given)
    local job = (find or find_job)(given.job)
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

-- Renewals are most of a busy fleet's calls, so they read only these fields of the job.
local function find_run(id)
  local run, ended = unpack(call('HMGET', key(id), 'run', 'ended'))
  return run and { id = id, run = run, ended = ended }
end

operations.renew = as_holder(function(job, ticket, given)
  ticket.seen, ticket.due, ticket.rows, ticket.nbytes = now, now + given.lease, given.rows, given.nbytes
  save(job, ticket)
end, find_run)

operations.retry = as_holder(function(job, ticket, given)
  ticket.attempts, ticket.lost_to = given.attempts, given.lost_to
  update(job, { message = given.message })
  if given.message ~= '' then
    log_event(job, event('retried', ticket.worker, given.message))
  end
  if given.delay == 0 then
    return send(job, ticket, true)
  end
  ticket.state, ticket.due, ticket.holder = 'delayed', now + given.delay, nil
  save(job, ticket)
end)

operations.restart = as_holder(function(job, ticket, given)
  start_run(given.following, job, event('retried', ticket.worker, given.message))
end)

local function count_unit(job, ticket, given)
  call('SETRANGE', key(job.id, 'states'), ticket.index, given.has_failed and 'f' or 'd')
  ticket.rows, ticket.nbytes = given.rows, given.nbytes
  update(job, {
    units_done = job.units_done + 1,
    rows = job.rows + given.rows,
    nbytes = job.nbytes + given.nbytes,
    worked = now,
    worked_bytes = (job.worked_bytes or 0) + given.nbytes,
  })
  call('ZADD', key(job.id, 'slowest'), now - ticket.started, cjson.encode(ticket))
  call('ZREMRANGEBYRANK', key(job.id, 'slowest'), 0, -MOST_SLOWEST - 1)
end

operations.finish = as_holder(function(job, ticket, given)
  call('HDEL', key(job.id, 'tickets'), ticket.id)
  if ticket.index then
    count_unit(job, ticket, given)
  elseif ticket.task == 'probe' then
    call('HINCRBY', key(job.id), 'probes_done', 1)
  end
  if ticket.attempts then
    update(job, { message = '' })
  end
  fill_window(job)
end)

local function count_round(job, figures)
  if figures.counted ~= job.counted then
    update(job, { worked_bytes = 0 }) -- Data that passes through two stages counts once.
  end
  update(job, figures)
  call('UNLINK', key(job.id, 'plan')) -- An earlier run's plan says nothing of this round.
  update(job, { measured = now, measured_bytes = job.nbytes })
  call('SET', key(job.id, 'states'), string.rep('d', job.units_done) .. string.rep('w', job.units - job.units_done))
end

-- Start on the units that are due, which the caller has put in the list `given.units`.
operations.begin = as_holder(function(job, ticket, given)
  call('HDEL', key(job.id, 'tickets'), ticket.id)
  if call('PERSIST', given.units) == 1 then
    call('RENAME', given.units, key(job.id, 'waiting'))
  end
  update(job, { stage = given.stage, message = '' })
  call('RPUSH', key(job.id, 'stages'), cjson.encode({ given.stage, now }))
  if given.probes then
    update(job, given.probes)
  end
  if given.figures then
    count_round(job, given.figures)
  end
  if given.plan then
    call('SET', key(job.id, 'plan'), given.plan)
  end
  send_next(job, true) -- Ahead of other jobs, so that a small job waits its turn once and not at each step.
  fill_window(job)
end)

operations.record_failures = as_holder(function(job, _, given)
  for _, failure in ipairs(given.failures) do
    record_failure(job, failure)
  end
end)

local function conclude(job, given)
  log_deaths(job, tickets_of(job))
  log_event(job, event('ended', given.by, given.totals.state))
  local seconds = now - (job.started or now)
  update(job, { ended = now, queued = 0, rate = seconds > 0 and (job.worked_bytes or 0) / seconds or 0 })
  update(job, given.totals)
  call('SET', key(job.id, 'outcome'), given.outcome)
  on_keys('UNLINK', job.id, WORKING_KEYS)
  call('EXPIRE', key(job.id), KEEP_SECONDS)
  for _, suffixes in ipairs({ RUN_KEYS, PLAN_KEYS, JOB_KEYS }) do
    on_keys('EXPIRE', job.id, suffixes, KEEP_SECONDS)
  end
  call('ZREM', ACTIVE, job.id)
  for _, index in ipairs({ ENDED, ended_as(job.state) }) do
    call('ZADD', index, now, job.id)
    call('ZREMRANGEBYSCORE', index, 0, now - KEEP_SECONDS)
    call('EXPIRE', index, KEEP_SECONDS)
  end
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
