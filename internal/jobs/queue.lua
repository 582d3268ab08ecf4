-- KEYS: the jobs by when each is due; their payloads, and under id .. '#' their attempts.
-- Times are milliseconds on Redis's clock. Every operation is safe to run twice or late.
local due, payloads = KEYS[1], KEYS[2]
local operation, capacity, attempts, patience = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function remove(id)
  redis.call('ZREM', due, id)
  redis.call('HDEL', payloads, id, id .. '#')
end

if operation == 'add' then -- id, payload
  local id = ARGV[5]
  for _, unclaimed in ipairs(redis.call('ZRANGEBYSCORE', due, '-inf', now - patience)) do
    remove(unclaimed)
  end
  local length = redis.call('ZCARD', due)
  if length == 0 then
    redis.call('DEL', payloads) -- eviction may have taken one key and left the other
  end
  if not redis.call('ZSCORE', due, id) then
    if length >= capacity then
      return 0
    end
    redis.call('ZADD', due, now, id)
  end
  redis.call('HSET', payloads, id, ARGV[6])
  redis.call('PEXPIRE', due, patience)
  redis.call('PEXPIRE', payloads, patience)
  return 1
elseif operation == 'claim' then -- lease, the kinds that the caller can run
  local known = {}
  for i = 6, #ARGV do
    known[ARGV[i]] = true
  end
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', due, '-inf', now)) do
    if known[string.match(id, '^[^.]*')] then
      local payload = redis.call('HGET', payloads, id)
      local attempt = payload and redis.call('HINCRBY', payloads, id .. '#', 1)
      if attempt and attempt <= attempts then
        redis.call('ZADD', due, now + ARGV[5], id)
        return {id, payload, attempt}
      end
      remove(id)
    end
  end
  return {}
elseif operation == 'delay' then -- id, by how much
  return redis.call('ZADD', due, 'XX', now + ARGV[6], ARGV[5])
elseif operation == 'remove' then -- id
  remove(ARGV[5])
  return 1
end
