#!lua flags=allow-oom
-- The only writer of the protocol's keys. Safe to run twice, or late.
--
-- head  hash: history, server, seq, books (packed as below), and per open fence
--       'F'..id -> second-delete delay in ms (10 digits) .. changes
-- log   list of records, the last one being number seq: kind .. id .. changes,
--       where kind is F (fence), L (lift) or D (second delete). The id of a D is
--       its delay, so that equal ones fall together while they are pending
-- due   sorted set by time in microseconds: 'F'..id for a fence's expiry,
--       a D record for a second delete, and the history, which proves that
--       the key was not lost
local head, log, due = KEYS[1], KEYS[2], KEYS[3]
local known, position, holder, wanted = ARGV[1], tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[4])
local minLease, maxLease, fenceLease = tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7])
local firstOperation = 8
local page, dueEvery, keepTime, keepBytes = 2000, 1e4, 300e6, 4e6
local callWindow, callsPerWindow = 1e5, 1000
-- Turning numbers into text and back would be most of a call's cost.
local books = '<dddddddddc8'

-- A writable replica has its master's id and history, but a log that forks from it.
local replication = redis.call('INFO', 'replication')
if not string.find(replication, 'role:master', 1, true) then
  return redis.error_reply('READONLY cacheplugin cannot keep its log on a replica')
end
local _, before = string.find(replication, 'master_replid:', 1, true)
local server = string.sub(replication, before + 1, before + 40)
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]

-- The name of a history is never used twice, even by a call that is repeated.
local function reset()
  local history = string.sub(redis.sha1hex(server .. holder .. time[1] .. '.' .. time[2]), 1, 16)
  redis.call('UNLINK', head, log, due)
  redis.call('HSET', head, 'history', history, 'server', server, 'seq', 0,
    'books', struct.pack(books, now + keepTime, 0, now, 0, 0, 0, minLease, now, 0, string.rep(' ', 8)))
  redis.call('ZADD', due, '+inf', history)
end

local function exchange()
  local state = redis.call('HMGET', head, 'history', 'server', 'seq', 'books')
  local history, seq = state[1], state[3] + 0
  if state[2] ~= server or (history == known and position > seq) then return nil end
  local nextDue, mark, marked, bytes, latest, others, shortest, window, calls, lastHolder = struct.unpack(books, state[4])

  -- Looking on every call also keeps the key from being the least recently used.
  if not redis.call('ZSCORE', due, history) then return nil end

  local lost, appended = {}, {}
  local working = #ARGV >= firstOperation or nextDue <= now
  if working then
    local function append(record)
      seq, bytes, appended[#appended + 1] = seq + 1, bytes + #record, record
    end
    local function schedule(at, member)
      redis.call('ZADD', due, 'GT', string.format('%d', at), member)
      nextDue = math.min(nextDue, at)
    end
    local function lift(field, at)
      local fence = redis.call('HGET', head, field)
      redis.call('ZREM', due, field)
      if not fence then return end
      local delay = tonumber(string.sub(fence, 1, 10))
      redis.call('HDEL', head, field)
      append('L' .. string.sub(field, 2) .. string.sub(fence, 11))
      if delay >= 0 then schedule(at + delay * 1000, 'D000000' .. fence) end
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

    if nextDue <= now then
      local ripe = redis.call('ZRANGE', due, '-inf', string.format('%d', now), 'BYSCORE', 'LIMIT', '0', page, 'WITHSCORES')
      if #ripe > 0 then redis.call('ZREMRANGEBYRANK', due, '0', #ripe / 2 - 1) end
      for i = 1, #ripe, 2 do
        if string.sub(ripe[i], 1, 1) == 'F' then lift(ripe[i], tonumber(ripe[i + 1])) else append(ripe[i]) end
      end
      local first = redis.call('ZRANGE', due, '0', '0', 'WITHSCORES')
      nextDue = first[1] == history and now + keepTime or tonumber(first[2])
      -- Under steady writes, what is due is done in batches.
      if nextDue > now then nextDue = math.max(nextDue, now + dueEvery) end
    end
    for i = 1, #appended, page do
      redis.call('RPUSH', log, unpack(appended, i, math.min(i + page - 1, #appended)))
    end

    -- Two generations of records are kept, each bounded in age and in bytes.
    if bytes > keepBytes or now > marked + keepTime then
      redis.call('LTRIM', log, math.min(mark - seq, -1), -1)
      mark, marked, bytes = seq, now, 0
    end
  end

  -- latest is when the last lease ends, and others when the last lease of any
  -- other holder does.
  local wait = math.max(0, math.min(maxLease, (lastHolder == holder and others or latest) - now))
  local lease = 0
  if wanted > 0 then
    -- Leases lengthen with the rate of calls, so that many holders do not fill a core.
    calls = calls + 1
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
  end
  if working or wanted > 0 then
    redis.call('HSET', head, 'seq', string.format('%d', seq),
      'books', struct.pack(books, nextDue, mark, marked, bytes, latest, others, shortest, window, calls, lastHolder))
  end

  -- A caller that cannot continue from its position starts over, from the oldest
  -- record that is kept, and is told which fences are open.
  local restart, open, records = 0, {}, appended
  if history ~= known or position < seq - #appended then
    local oldest = seq - redis.call('LLEN', log)
    if oldest < 0 then return nil end
    if history ~= known or position < oldest then
      restart, position = 1, oldest
      local fields = redis.call('HGETALL', head)
      for i = 1, #fields, 2 do
        if string.sub(fields[i], 1, 1) == 'F' then open[#open + 1] = fields[i] .. string.sub(fields[i + 1], 11) end
      end
    end
    local first, last = position - seq, math.min(position - seq + page - 1, -1)
    records = first < 0 and redis.call('LRANGE', log, string.format('%d', first), string.format('%d', last)) or {}
  end
  return {history, seq, position, restart, lease, wait, records, open, lost}
end

-- Missing, foreign or damaged state is never taken to mean that nothing happened.
local ok, reply = pcall(exchange)
if ok and reply then return reply end
reset()
return exchange()
