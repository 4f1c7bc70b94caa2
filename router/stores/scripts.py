"""The Lua that `RedisStore` runs, so that each of its steps is atomic. `docs/storage.md` lists the keys.

`log:ID` is a Redis stream. `meta:ID` is a hash of `owner`, `claim`, `length`, `lease`, `finished`, `labels`,
and a requested cancellation's `cause`. `streams` is a sorted set of the ids that were active in the last five
minutes, and `cancel:REPLICA` and `record:users:ID` are sets. Leases run on Redis's clock, so the replicas'
clocks needn't agree.
"""

from thinkroute.router.stores import LINK_SPACE

_PRELUDE = f"""
local prefix, time = ARGV[1], redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
-- Leases run on Redis's clock, so the replicas' clocks needn't agree. One runs from when its renewal was
-- sent, since a renewal that was held up on its way shows nothing about the present.
local sent = math.min(now, tonumber(ARGV[2]) or now)
local args = {{}}
for i = 3, #ARGV do args[i - 2] = ARGV[i] end

local function key(kind, name) return prefix .. ':' .. kind .. ':' .. name end
local function link_key(id, space) return key('record:link', (space or '{LINK_SPACE}') .. ':' .. id) end
local function is_deleted(id) return redis.call('EXISTS', key('record:deleted', id)) == 1 end

-- `previous` comes before a link's items, so its JSON needn't be decoded.
local function previous_of(link)
  return string.match(string.match(link, '"previous":([^,}}]*)') or '', '"(.*)"')
end

local function keep(name, ttl)
  if redis.call('PTTL', name) < tonumber(ttl) then redis.call('PEXPIRE', name, ttl) end
end

-- Redis judges a script by its first write. After this one, which takes no memory, a full Redis runs the
-- rest. A server that is no longer the primary, and so may be behind, refuses it.
local function on_primary_even_if_full() redis.call('DEL', prefix .. ':nothing') end

local function ask_to_cancel(id)
  local meta = redis.call('HMGET', key('meta', id), 'owner', 'finished')
  local is_new = meta[1] and not meta[2] and redis.call('SADD', key('cancel', meta[1]), id) == 1
  if is_new then keep(key('cancel', meta[1]), redis.call('PTTL', key('meta', id)) + 1000) end
  return meta[1], is_new
end
"""


def _script(body: str) -> str:
    """A script that reads `args`. Its answer comes with Redis's time."""
    return f"{_PRELUDE}\nlocal function main(){body}end\nreturn {{now, main() or 0}}"


# An entry's id is the log's length after it, so a cursor is an id to read from.
WRITE = _script("""
local owner, lease, format, history, has_events = unpack(args, 1, 5)
local index, lengths, cancels = prefix .. ':streams', {}, {}
if has_events == '0' then on_primary_even_if_full() end
for i = 6, #args, 10 do
  local id, claim, start, stop, finished, running, events, labels, log_ttl, meta_ttl = unpack(args, i, i + 9)
  local log, meta = key('log', id), key('meta', id)
  local held = redis.call('HMGET', meta, 'claim', 'length')
  local length
  if held[1] and held[1] ~= claim then
    length = 'taken'
  elseif not held[1] and is_deleted(id) then
    length = 'deleted'
  elseif not held[1] and start ~= '0' then
    -- Redis has lost the log. Only a write from the start carries its labels.
    length = 0
  else
    redis.call('HSET', meta, 'owner', owner, 'claim', claim)
    if running == '1' then redis.call('HSET', meta, 'lease', sent + lease) end
    redis.call('HSETNX', meta, 'lease', sent)
    if not held[1] then redis.call('DEL', log) end
    if labels ~= '' then redis.call('HSET', meta, 'labels', labels) end
    length = redis.call('EXISTS', log) == 1 and tonumber(held[2]) or 0
    if tonumber(start) == length and stop ~= start then
      redis.call('XADD', log, stop .. '-0', 'v', format, 'events', events)
      length = tonumber(stop)
      if finished == '1' then redis.call('HSET', meta, 'finished', 1) end
    end
    redis.call('HSET', meta, 'length', length)
    redis.call('PEXPIRE', meta, meta_ttl)
    redis.call('PEXPIRE', log, log_ttl)
    local announced = tonumber(redis.call('ZSCORE', index, id) or 0)
    if not held[1] or finished == '1' or announced < now - lease / 3 then
      redis.call('ZADD', index, now, id)
    end
    keep(index, meta_ttl)
  end
  lengths[#lengths + 1] = length
end
redis.call('ZREMRANGEBYSCORE', index, '-inf', now - history)
for i, id in ipairs(redis.call('SMEMBERS', key('cancel', owner))) do
  local meta = redis.call('HMGET', key('meta', id), 'cause', 'owner', 'finished')
  cancels[i] = {id, meta[1]}
  if meta[3] or not meta[2] then redis.call('SREM', key('cancel', owner), id) end
end
return {lengths, cancels}
""")

STATES = _script("""
on_primary_even_if_full()
local states = {}
for i, id in ipairs(args) do
  local meta = redis.call('HMGET', key('meta', id), 'lease', 'finished')
  local silence = now - (tonumber(meta[1]) or now)
  local name = not meta[1] and 'missing' or meta[2] and 'finished' or silence < 0 and 'open' or 'silent'
  states[i] = {name, math.max(silence, 0)}
end
return states
""")

ANNOUNCEMENTS = _script("""
local since = args[1] ~= '' and args[1] or now - args[2]
local ids, found = redis.call('ZRANGEBYSCORE', prefix .. ':streams', since, '+inf', 'WITHSCORES'), {}
for i = 1, #ids, 2 do
  local meta = redis.call('HMGET', key('meta', ids[i]), 'owner', 'claim', 'labels', 'lease', 'finished')
  if meta[2] then
    local open = not meta[5] and tonumber(meta[4]) > now
    found[#found + 1] = {ids[i], meta[1], meta[2], meta[3] or '{}', open and 1 or 0, now - ids[i + 1]}
  end
end
return {now, found}
""")

CANCEL = _script("""
local id, cause = unpack(args)
on_primary_even_if_full()
local owner, is_new = ask_to_cancel(id)
if is_new and cause then redis.call('HSET', key('meta', id), 'cause', cause) end
return owner and 1
""")

# A link's `users` are the responses that continue it, and the links made of those.
CREATE = _script("""
local id, data, ttl, owner, lease, meta_ttl = unpack(args, 1, 6)
for i = 7, #args, 2 do
  if args[i + 1] == '' and redis.call('EXISTS', link_key(args[i])) == 0 then return end
end
redis.call('SET', key('record:response', id), data, 'PX', ttl)
for i = 7, #args, 2 do
  local link, users = link_key(args[i]), key('record:users', args[i])
  if args[i + 1] ~= '' then redis.call('SET', link, args[i + 1], 'NX') end
  redis.call('SADD', users, args[i + 2] and 'link:' .. args[i + 2] or id)
  keep(link, ttl)
  keep(users, ttl)
end
redis.call('HSET', key('meta', id), 'owner', owner, 'lease', now + lease)
redis.call('PEXPIRE', key('meta', id), meta_ttl)
return 1
""")

# A response that was let in may end even in a full Redis.
UPDATE = _script("""
local id, data, ttl, only_from = unpack(args, 1, 4)
on_primary_even_if_full()
if only_from ~= '' and redis.call('GET', key('record:response', id)) ~= only_from then return end
if not redis.call('SET', key('record:response', id), data, 'PX', ttl, 'XX') then return end
for i = 5, #args do
  keep(link_key(args[i]), ttl)
  keep(key('record:users', args[i]), ttl)
end
""")

GET = _script("""
on_primary_even_if_full()
local found = {}
for i, id in ipairs(args) do
  found[i] = not is_deleted(id) and redis.call('GET', key('record:response', id))
end
return found
""")

LINKS = _script("""
local id, space = unpack(args)
on_primary_even_if_full()
local links = {}
while id do
  local link = redis.call('GET', link_key(id, space))
  if not link then break end
  links[#links + 1], id = link, previous_of(link)
end
return links
""")

# The mark keeps the stream's owner from writing its log again.
DELETE = _script("""
local id, previous, ttl = unpack(args)
on_primary_even_if_full()
ask_to_cancel(id)
redis.call('SET', key('record:deleted', id), 1, 'PX', ttl)
redis.call('DEL', key('record:response', id), key('log', id), key('meta', id))
local user = id
while previous and redis.call('SREM', key('record:users', previous), user) == 1 do
  if redis.call('EXISTS', key('record:users', previous)) == 1 then break end
  local link = redis.call('GET', link_key(previous)) or ''
  redis.call('DEL', link_key(previous))
  user, previous = 'link:' .. previous, previous_of(link)
end
""")

IS_DELETED = _script("""
on_primary_even_if_full()
return is_deleted(args[1]) and 1
""")
