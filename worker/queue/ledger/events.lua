-- A job's log of events, and the workers that have stopped answering.

local LOST = PREFIX .. 'lost'
local LOST_SECONDS = 24 * 3600
local MOST_EVENTS = 100

local function event(kind, who, detail, time)
  return { time or now, kind, who or '', detail or '' }
end

-- The log is a set, so a worker's death is one event however many units it held.
local function log_event(job, entry)
  call('ZADD', key(job.id, 'events'), entry[1], cjson.encode(entry))
  call('ZREMRANGEBYRANK', key(job.id, 'events'), 0, -MOST_EVENTS - 1)
end

-- The event for a lease that has run out. If its worker went on answering, only that slot died.
local function death_of(ticket)
  local stored = call('HGET', WORKERS, ticket.worker) or call('HGET', LOST, ticket.worker)
  local seen = stored and cjson.decode(stored).seen
  if seen and seen < (ticket.seen + ticket.due) / 2 then
    return event('worker lost', ticket.worker, '', seen)
  end
  return event('slot lost', ticket.worker, '', ticket.seen)
end

local function deaths_among(tickets)
  local deaths = {}
  for _, ticket in pairs(tickets) do
    if ticket.state == 'running' and ticket.due <= now then
      table.insert(deaths, death_of(ticket))
    end
  end
  return deaths
end

local function log_deaths(job, tickets)
  for _, death in ipairs(deaths_among(tickets)) do
    log_event(job, death)
  end
end

local function note_lost(worker)
  for name, earlier in pairs(read_hash(LOST, cjson.decode)) do
    if earlier.due < now - LOST_SECONDS then
      call('HDEL', LOST, name)
    end
  end
  call('HDEL', WORKERS, worker.name)
  call('HSET', LOST, worker.name, cjson.encode(worker))
  call('EXPIRE', LOST, LOST_SECONDS)
end
