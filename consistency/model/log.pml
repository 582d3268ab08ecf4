/* The log and its mirrors, on the scale of a read lease, within one history.
 * epoch.pml has the scale of seconds.
 *
 * Two processes mirror the log. Two commits to one tag, and a load, come from
 * either; the first also serves hits. Any reply may be delayed without bound, and
 * Redis may trim the log at any time. A call reaches Redis at once, which is the
 * worst case: a lease runs from when it was asked for.
 * The property: a hit holds every commit that ended before its read started.
 *
 * Timers count down together. One entry and one load are enough, since a stale
 * hit involves no more. The second delete is left out: it only invalidates more.
 * So are standing fences: one that is borrowed has been through the same steps.
 */
#define READ_LEASE 1
#define WRITES     2
#define READER     0
#define bit_of(w)  (1 << (w))
#define down(t)    t = (t > 0 -> t - 1 : 0)
#define least(a, b) (a < b -> a : b)

byte row;                                  /* PostgreSQL: the number of commits */

byte seq, oldest, open;                    /* Redis; open has a bit per fence */
byte toggles[2 * WRITES + 1];              /* a record: the bit of its fence... */
bool lifts[2 * WRITES + 1];                /* ...and whether it is the lift */
byte leased;

typedef Mirror {
  byte position, fences;
  byte young                               /* until hold.since is a lease ago */
}
Mirror m[2];

byte floor, touched;                       /* the rest of the reader's mirror */
byte trusted;                              /* what is left of its read lease */
byte calling;                              /* of the lease that it is asking for */

mtype = { waiting, cleared, committed, lifted, unloaded, stamped, stored };
byte begun;
mtype phase[WRITES] = waiting;
byte wait[WRITES];

mtype entry = unloaded;
byte stamp, value;

inline append(w, isLift) { seq++; toggles[seq] = bit_of(w); lifts[seq] = isLift }

#define valid (entry == stored && m[READER].fences == 0 && touched <= stamp && floor <= stamp)

inline hit(owed) {
  assert(value >= owed);
#ifdef WITNESS
  assert(value < WRITES)
#endif
}

/* follower.exchange: send, run log.lua, apply the reply. */
active [2] proctype follower() {
  byte w = WRITES, owed, after, upto, fences, others;
  bool restart;
end:
  do
  :: atomic {
       if
       :: _pid == READER -> owed = row; if :: calling = READ_LEASE; leased = READ_LEASE :: skip fi
       :: else
       fi;
       if :: begun < WRITES -> w = begun; begun++ :: skip fi;
       if :: oldest = seq :: oldest < seq -> oldest++ :: skip fi;
       if
       :: w < WRITES ->
#ifndef WITHOUT_FENCE
          open = open | bit_of(w);
#endif
          append(w, false);
          others = (_pid == READER -> 0 : leased);
#ifdef WITHOUT_FENCE
          toggles[seq] = 0;
#endif
#ifdef WITHOUT_LEASE_WAIT
          others = 0;
#endif
#ifdef WITHOUT_OWN_MIRROR
          wait[w] = others; phase[w] = cleared; w = WRITES;
#endif
       :: else
       fi;
       restart = m[_pid].position < oldest;
       after = (restart -> oldest : m[_pid].position);
       upto = seq;
       fences = (restart -> open : 0);
#ifdef WITHOUT_GAP_CHECK
       restart = false
#endif
     }
     d_step {
       if
       :: restart ->
          m[_pid].young = READ_LEASE;
          if
          :: _pid == READER -> touched = 0; trusted = 0;
#ifndef WITHOUT_FLOOR
             floor = after
#endif
          :: else
          fi;
#ifdef WITHOUT_OPEN_FENCES
          fences = 0;
#endif
          m[_pid].fences = fences
       :: else
       fi;
       do
       :: after < upto ->
          after++;
          if :: _pid == READER -> touched = after :: else fi;
          if
          :: lifts[after] -> m[_pid].fences = m[_pid].fences & ~toggles[after]
          :: else ->
             if :: m[_pid].fences == 0 -> m[_pid].young = READ_LEASE :: else fi;
             m[_pid].fences = m[_pid].fences | toggles[after]
          fi
       :: else -> break
       od;
       m[_pid].position = upto;
       if
       :: _pid == READER ->
          trusted = (calling > trusted -> calling : trusted); calling = 0;
          if :: valid -> hit(owed) :: else fi   /* the reads that waited for this call */
       :: else
       fi;

       /* A fence inherits the wait of the unbroken run of fences before it. */
       if
       :: w < WRITES ->
          wait[w] = least(others, m[_pid].young); phase[w] = cleared;
#ifdef WITHOUT_INHERITED_WAIT
          if :: m[_pid].fences != bit_of(w) -> wait[w] = 0 :: else fi
#endif
       :: else
       fi;
       if :: _pid == READER || m[_pid].fences == 0 -> m[_pid].young = 0 :: else fi;   /* not needed again */
       w = WRITES; owed = 0; after = 0; upto = 0; fences = 0; others = 0; restart = false
     }
  od
}

inline write(w) {
  if
  :: phase[w] == cleared && wait[w] == 0 -> row++; phase[w] = committed
  :: phase[w] == committed -> open = open & ~bit_of(w); append(w, true); phase[w] = lifted
  fi
}

active proctype world() {
end:
  do
  :: d_step { write(0) }
  :: d_step { write(1) }
  :: d_step { trusted > 0 && valid -> hit(row) }
  :: d_step { entry == unloaded -> stamp = m[0].position; entry = stamped }
  :: d_step { entry == unloaded -> stamp = m[1].position; entry = stamped }
  :: d_step { entry == stamped -> value = row; entry = stored }
#ifdef WITHOUT_EARLY_STAMP
  :: d_step { entry == stored -> stamp = m[READER].position }
#endif
  :: d_step { down(leased); down(trusted); down(calling); down(m[1].young); down(wait[0]); down(wait[1]) }
  od
}
