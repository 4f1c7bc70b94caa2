"""The Lua that `RedisStore` runs, so that each of its steps is atomic. `docs/redis.md` describes the keys.

A full Redis judges a script by its first write. `WRITE` begins with one that takes memory, so it is refused
whole. The scripts that replicas need in order to cope with a full Redis begin with `_EVEN_IF_FULL`.
"""

# Leases run on Redis's clock, so the replicas' clocks needn't agree.
_PRELUDE = """
local prefix, time = ARGV[1], redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local function key(kind, name) return prefix .. ':' .. kind .. ':' .. name end
"""

_EVEN_IF_FULL = "redis.call('DEL', prefix .. ':nothing')"

# An entry's id is the log's length after it, so a cursor is an id to read from.
WRITE = f"""{_PRELUDE}
local owner, ttl, lease, format, history = unpack(ARGV, 2, 6)
local index, lengths = prefix .. ':streams', {{}}
for i = 7, #ARGV, 8 do
  local id, claim, start, stop, finished, events, labels, announce = unpack(ARGV, i, i + 7)
  local log, meta = key('log', id), key('meta', id)
  local held = redis.call('HMGET', meta, 'claim', 'length')
  local length = -1
  if not held[1] and start ~= '0' then
    -- Redis has lost the log. Only a write from the start carries its labels.
    length = 0
  elseif not held[1] or held[1] == claim then
    redis.call('HSET', meta, 'owner', owner, 'claim', claim, 'lease', now + lease)
    if not held[1] then redis.call('DEL', log) end
    if labels ~= '' then redis.call('HSET', meta, 'labels', labels) end
    length = redis.call('EXISTS', log) == 1 and held[2] or '0'
    if start == length and stop ~= start then
      redis.call('XADD', log, stop .. '-0', 'v', format, 'events', events)
      length = stop
      if finished == '1' then
        redis.call('HSET', meta, 'finished', 1)
        redis.call('SREM', key('cancel', owner), id)
      end
    end
    redis.call('HSET', meta, 'length', length)
    redis.call('PEXPIRE', meta, ttl)
    redis.call('PEXPIRE', log, ttl)
    if announce == '1' then
      local announced = tonumber(redis.call('ZSCORE', index, id) or 0)
      if not held[1] or finished == '1' or announced < now - lease / 3 then
        redis.call('ZADD', index, now, id)
      end
    end
  end
  lengths[#lengths + 1] = tonumber(length)
end
redis.call('ZREMRANGEBYSCORE', index, '-inf', now - history)
redis.call('PEXPIRE', index, ttl)
return lengths
"""

STATES = f"""{_PRELUDE}
local states = {{}}
for i = 2, #ARGV do
  local meta = redis.call('HMGET', key('meta', ARGV[i]), 'lease', 'finished')
  states[i - 1] = not meta[1] and 'missing' or meta[2] and 'finished'
    or tonumber(meta[1]) > now and 'open' or 'orphaned'
end
return states
"""

ANNOUNCEMENTS = f"""{_PRELUDE}
local since = ARGV[2] ~= '' and ARGV[2] or now - ARGV[3]
local ids, found = redis.call('ZRANGEBYSCORE', prefix .. ':streams', since, '+inf', 'WITHSCORES'), {{}}
for i = 1, #ids, 2 do
  local meta = redis.call('HMGET', key('meta', ids[i]), 'owner', 'claim', 'labels', 'lease', 'finished')
  if meta[1] then
    local open = not meta[5] and tonumber(meta[4]) > now
    found[#found + 1] = {{ids[i], meta[1], meta[2], meta[3] or '{{}}', open and 1 or 0, now - ids[i + 1]}}
  end
end
return {{now, found}}
"""

CANCEL = f"""{_PRELUDE}
local id, ttl, cause = unpack(ARGV, 2)
local meta = redis.call('HMGET', key('meta', id), 'owner', 'finished')
if meta[1] and not meta[2] then
  {_EVEN_IF_FULL}
  if redis.call('SADD', key('cancel', meta[1]), id) == 1 and cause then
    redis.call('HSET', key('meta', id), 'cause', cause)
  end
  redis.call('PEXPIRE', key('cancel', meta[1]), ttl)
end
return meta[1] and 1 or 0
"""

ASK = f"""{_PRELUDE}
local kind, owner, id, ttl = unpack(ARGV, 2)
{_EVEN_IF_FULL}
redis.call('SADD', key(kind, owner), id)
redis.call('PEXPIRE', key(kind, owner), math.max(ttl, redis.call('PTTL', key('replica', owner))))
"""

HEARTBEAT = f"""{_PRELUDE}
local owner, ttl, lease, behind, doubt = unpack(ARGV, 2, 6)
local replica, cancels = key('replica', owner), {{}}
{_EVEN_IF_FULL}
local number = redis.call('HINCRBY', replica, 'heartbeats', 1)
redis.call('HSET', replica, 'lease', now + lease)
redis.call('PEXPIRE', replica, ttl)
-- A Redis that has seen no heartbeat may have been emptied, which the other replicas have yet to notice.
local known = redis.call('GETSET', prefix .. ':known', 1)
redis.call('PEXPIRE', prefix .. ':known', ttl)
if behind == '1' or not known then redis.call('SET', prefix .. ':incomplete', 1, 'PX', doubt) end
for i = 7, #ARGV do
  redis.call('SREM', key('erase', owner), ARGV[i])
  redis.call('SREM', key('cancel', owner), ARGV[i])
end
for i, id in ipairs(redis.call('SMEMBERS', key('cancel', owner))) do
  cancels[i] = {{id, redis.call('HGET', key('meta', id), 'cause')}}
end
local incomplete = redis.call('EXISTS', prefix .. ':incomplete')
local resend = redis.call('SPOP', key('resend', owner), 256)
return {{number, incomplete, cancels, redis.call('SMEMBERS', key('erase', owner)), resend}}
"""

IS_ALIVE = f"""{_PRELUDE}
return tonumber(redis.call('HGET', key('replica', ARGV[2]), 'lease') or 0) > now and 1 or 0
"""

RENEW = f"""{_PRELUDE}
local found = {{}}
for i = 2, #ARGV, 2 do found[i / 2] = redis.call('PEXPIRE', key('record', ARGV[i]), ARGV[i + 1]) end
return found
"""
