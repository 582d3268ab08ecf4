#!lua flags=allow-oom
-- The only writer of the protocol's keys. Safe to run twice, or late.
--
-- head  hash: history, server, seq, the bookkeeping below, and per open fence
--       'F'..id -> second-delete delay in ms (10 digits) .. changes
-- log   list of records, the last one being number seq: kind .. id .. changes,
--       where kind is F (fence), L (lift) or D (second delete)
-- due   sorted set by time in microseconds: 'F'..id for a fence's expiry,
--       a D record for a second delete, and the history, which proves that
--       the key was not lost
local head, log, due = KEYS[1], KEYS[2], KEYS[3]
local known, position, holder, wanted = ARGV[1], tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[4])
local minLease, maxLease, fenceLease = tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7])
local firstOperation = 8
local page, keepTime, keepBytes = 2000, 300e6, 4e6
local callWindow, callsPerWindow = 1e5, 1000

-- A writable replica has its master's id and history, but a log that forks from it.
local replication = redis.call('INFO', 'replication')
if not string.find(replication, 'role:master', 1, true) then
  return redis.error_reply('READONLY cacheplugin cannot keep its log on a replica')
end
local server = string.match(replication, 'master_replid:(%x+)')
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]

-- The name of a history is never used twice, even by a call that is repeated.
local function reset()
  local history = string.sub(redis.sha1hex(server .. holder .. time[1] .. '.' .. time[2]), 1, 16)
  redis.call('UNLINK', head, log, due)
  redis.call('HSET', head, 'history', history, 'server', server, 'seq', 0, 'next', now + keepTime,
    'mark', 0, 'marked', now, 'bytes', 0,
    'holder', '', 'latest', 0, 'others', 0, 'lease', minLease, 'window', now, 'calls', 0)
  redis.call('ZADD', due, '+inf', history)
end

local function exchange()
  local state = redis.call('HMGET', head, 'history', 'server', 'seq', 'next', 'holder', 'latest', 'others')
  local history, seq, nextDue = state[1], tonumber(state[3]), tonumber(state[4])
  local lastHolder, latest, others = state[5], tonumber(state[6]), tonumber(state[7])
  if state[2] ~= server or (history == known and position > seq) then return nil end

  -- Looking on every call also keeps the key from being the least recently used.
  if not redis.call('ZSCORE', due, history) then return nil end

  local lost = {}
  if #ARGV >= firstOperation or nextDue <= now then
    local bytes = 0
    local function append(record)
      redis.call('RPUSH', log, record)
      seq, bytes = seq + 1, bytes + #record
    end
    local function schedule(at, member)
      redis.call('ZADD', due, at, member)
      nextDue = math.min(nextDue, at)
    end
    local function lift(field, at)
      local fence = redis.call('HGET', head, field)
      redis.call('ZREM', due, field)
      if not fence then return end
      local delay, rest = tonumber(string.sub(fence, 1, 10)), string.sub(field, 2) .. string.sub(fence, 11)
      redis.call('HDEL', head, field)
      append('L' .. rest)
      if delay >= 0 then schedule(at + delay * 1000, 'D' .. rest) end
    end

    for i = firstOperation, #ARGV, 2 do
      local kind, field, fence = string.sub(ARGV[i], 1, 1), 'F' .. string.sub(ARGV[i], 2), ARGV[i + 1]
      if kind == 'F' then
        if redis.call('HSETNX', head, field, fence) == 1 then append(field .. string.sub(fence, 11)) end
        schedule(now + fenceLease, field)
      elseif kind == 'L' then
        lift(field, now)
      elseif redis.call('HEXISTS', head, field) == 1 then
        schedule(now + fenceLease, field)
      else
        lost[#lost + 1] = string.sub(field, 2)
      end
    end

    for _ = 1, page do
      if nextDue > now then break end
      local first = redis.call('ZRANGE', due, 0, 0, 'WITHSCORES')
      nextDue = first[1] == history and now + keepTime or tonumber(first[2])
      if nextDue > now then break end
      if string.sub(first[1], 1, 1) == 'F' then
        lift(first[1], nextDue)
      else
        redis.call('ZREM', due, first[1])
        append(first[1])
      end
    end

    -- Two generations of records are kept, each bounded in age and in bytes.
    local kept = redis.call('HMGET', head, 'mark', 'marked', 'bytes')
    bytes = bytes + kept[3]
    if bytes > keepBytes or now > kept[2] + keepTime then
      redis.call('LTRIM', log, math.min(kept[1] - seq, -1), -1)
      redis.call('HSET', head, 'mark', seq, 'marked', now)
      bytes = 0
    end
    redis.call('HSET', head, 'seq', seq, 'next', nextDue, 'bytes', bytes)
  end

  -- latest is when the last lease ends, and others when the last lease of any
  -- other holder does.
  local wait = math.max(0, math.min(maxLease, (lastHolder == holder and others or latest) - now))
  local lease = 0
  if wanted > 0 then
    -- Leases lengthen with the rate of calls, so that many holders do not fill a core.
    local pace = redis.call('HMGET', head, 'lease', 'window', 'calls')
    local shortest, window, calls = tonumber(pace[1]), tonumber(pace[2]), pace[3] + 1
    if math.abs(now - window) > callWindow then
      local excess = calls / callsPerWindow * callWindow / math.abs(now - window)
      shortest, window, calls = math.max(minLease, math.min(maxLease, math.floor(shortest * excess))), now, 0
    end
    lease = math.max(wanted, shortest)
    if lastHolder == holder then
      latest = math.max(latest, now + lease)
    elseif now + lease >= latest then
      lastHolder, latest, others = holder, now + lease, latest
    else
      others = math.max(others, now + lease)
    end
    redis.call('HSET', head, 'holder', lastHolder, 'latest', latest, 'others', others,
      'lease', shortest, 'window', window, 'calls', calls)
  end

  -- A caller that cannot continue from its position starts over, from the oldest
  -- record that is kept, and is told which fences are open.
  local restart, open, records = 0, {}, {}
  if history ~= known or position < seq then
    local oldest = seq - redis.call('LLEN', log)
    if oldest < 0 then return nil end
    if history ~= known or position < oldest then
      restart, position = 1, oldest
      local fields = redis.call('HGETALL', head)
      for i = 1, #fields, 2 do
        if string.sub(fields[i], 1, 1) == 'F' then open[#open + 1] = fields[i] .. string.sub(fields[i + 1], 11) end
      end
    end
    if position < seq then
      records = redis.call('LRANGE', log, position - seq, math.min(position - seq + page - 1, -1))
    end
  end
  return {history, seq, position, restart, lease, wait, records, open, lost}
end

-- Missing, foreign or damaged state is never taken to mean that nothing happened.
local ok, reply = pcall(exchange)
if ok and reply then return reply end
reset()
return exchange()
