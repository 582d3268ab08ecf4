// Package bloomsync keeps Bloom filters that answer "no such row" without asking
// the database. Applications use its [Config]; the plugin runs the rest. It knows
// neither GORM nor SQL: values are tags, and a table is a [Source].
//
// The promise: a row that was committed through the plugin is never denied, in
// any process. One written from outside is denied until the plugin notices the
// write, and for [Config.MaxAge] at most. In any doubt a filter says nothing, and
// the read goes on as if there were none.
//
// # A snapshot and the log
//
// A filter is a snapshot that never changes, made by a scan that began after a
// stamp, plus the values that the log has named since that stamp, which every
// process tracks exactly. A value is absent only if
//
//   - the snapshot is younger than MaxAge, on the database's clock,
//   - the reader's view knows every write to the column since the stamp,
//   - none of those writes, finished or not, names the value, and
//   - the snapshot lacks it.
//
// Writers do nothing for a filter, and need not have one: their fence names the
// new value before it can be read. An insert that the scan misses is in the log:
//
//	builder                writer
//	                       fence 42 (7)
//	stamp = 7
//	the scan misses 42     42 is fenced, so not absent
//	                       COMMIT, lift 42 (8)
//	                       every later read finds 8 > 7
//
// # Placements
//
// A [Placement] decides only where the snapshot is probed. Each build has keys of
// its own in Redis, which expire, and nothing adds to them once it has ended. A
// reply counts only if it carries its own proof, so a key that is missing,
// truncated or someone else's denies nothing:
//
//	InProcess    loaded once, in chunks that are sealed to their build and place
//	RedisBitmap  a value's bits lie in one block, which ends in a salted checksum
//	RedisModule  each probe also asks for secret items, added first and last
//
// A process that cannot store a snapshot in Redis keeps it in its own memory,
// whatever the placement.
//
// # Rebuilding
//
// A snapshot is replaced before it reaches MaxAge and when many values have been
// written since its stamp; it serves until the next is ready. That is how a filter
// grows and sheds deleted keys. It is also replaced once it cannot serve: after a
// write whose values are unknown, a gap in the log, a new epoch or a lost key.
//
// A process first looks at the sealed manifest of the latest build, and loads that
// if it will do. Otherwise it scans, under a lock that only saves work. After a
// scan all processes rest for a multiple of what it took, so a table that keeps
// spoiling its filter is not scanned without pause. Lookups drive all of this: a
// filter that nobody consults comes to rest.
package bloomsync
