-- A run's failed files. They are one sorted set, in which the files of a cause lie together in the order
-- that they failed, so that any page of them is one range.

local FILES_IN_A_CAUSE = 2 ^ 30
local MOST_EXAMPLES = 20

local function cause_number(id, cause)
  local number = call('HGET', key(id, 'cause_numbers'), cause)
  if not number then
    number = call('RPUSH', key(id, 'cause_texts'), cause) - 1
    call('HSET', key(id, 'cause_numbers'), cause, number)
  end
  return number
end

local function record_failure(job, failure)
  if not call('ZSCORE', key(job.id, 'failed'), failure.file) then
    local place = call('ZINCRBY', key(job.id, 'cause_counts'), 1, failure.cause)
    call('ZADD', key(job.id, 'failed'), cause_number(job.id, failure.cause) * FILES_IN_A_CAUSE + place, failure.file)
    call('HINCRBY', key(job.id), 'failed_files', 1)
  end
end

function operations.causes(given)
  local failed, found = key(given.job, 'failed'), {}
  local flat = call('ZREVRANGE', key(given.job, 'cause_counts'), 0, given.limit - 1, 'WITHSCORES')
  for i = 1, #flat, 2 do
    local number = call('HGET', key(given.job, 'cause_numbers'), flat[i])
    local offset = call('ZCOUNT', failed, 0, number * FILES_IN_A_CAUSE)
    local files = call('ZRANGE', failed, offset, offset + math.min(flat[i + 1] + 0, MOST_EXAMPLES) - 1)
    table.insert(found, { cause = flat[i], count = flat[i + 1], files = files, offset = offset })
  end
  return list(found)
end

function operations.failures(given)
  local last, found = given.offset + given.limit - 1, {}
  local flat = call('ZRANGE', key(given.job, 'failed'), given.offset, last, 'WITHSCORES')
  for i = 1, #flat, 2 do
    local cause = call('LINDEX', key(given.job, 'cause_texts'), math.floor(flat[i + 1] / FILES_IN_A_CAUSE))
    table.insert(found, { file = flat[i], cause = cause })
  end
  return list(found)
end
