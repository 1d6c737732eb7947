-- Write and read Celery's messages: version 2 of its protocol, in the envelope of its Redis transport.
--
-- The files of this folder run as one script, which begins here, so each operation is atomic. That is why the
-- script pushes the messages itself: with Celery's producer, a process could die between a change and its message.

local PREFIX = 'shardmill:'
local call = redis.call
local clock = call('TIME')

local function queue_key(queue)
  return PREFIX .. 'queue.' .. queue
end

-- Fields that Celery's producer would leave empty are left out, since the reconciler reads every message.
local function celery_message(job, ticket)
  local task_id = job.id .. '-' .. ticket.id .. '-' .. clock[1] .. '.' .. clock[2]
  return cjson.encode({
    body = '[' .. cjson.encode({ job.id, ticket.id }) .. ',{},{}]',
    ['content-type'] = 'application/json',
    ['content-encoding'] = 'utf-8',
    headers = {
      lang = 'py',
      task = 'shardmill.' .. ticket.task,
      id = task_id,
      root_id = task_id,
      argsrepr = "['" .. job.id .. "', '" .. ticket.id .. "']",
      kwargsrepr = '{}',
      ignore_result = true,
    },
    properties = {
      correlation_id = task_id,
      delivery_tag = task_id,
      delivery_mode = 2,
      delivery_info = { exchange = '', routing_key = 'queue.' .. job.queue },
    },
  })
end

-- Consumers pop from the right, so an urgent message is the next one taken.
local function push_message(job, ticket, is_urgent)
  call(is_urgent and 'RPUSH' or 'LPUSH', queue_key(job.queue), celery_message(job, ticket))
end

-- The set of 'JOB-UNIT' for the messages that wait in a queue.
local function messages_in(queue)
  local found = {}
  for _, message in ipairs(call('LRANGE', queue_key(queue), 0, -1)) do
    found[string.match(message, '"correlation_id": ?"(%x+%-[^-]+)') or ''] = true
  end
  return found
end
