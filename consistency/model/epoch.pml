/* Epochs, closures and commits in flight, on the scale of seconds. log.pml has
 * shown that a mirror is as good as Redis itself, so here a read looks at Redis.
 *
 * Any call may fail, or reach either of two histories: that stands for a flush,
 * a restart, a failover and a misconfigured process. Other processes may close
 * the cache or move its home, and the epoch row may be lost, at any time.
 * The property: a hit holds what the database holds.
 *
 * A commit may stay in flight for ever. The assumptions are in the clock's guard:
 * a live writer reaches the epoch row once a tick, and the commit of a dead one
 * lands before its protection runs out.
 *
 * A tick is RenewEvery; the leases keep their order but not their ratio. A lease
 * runs from when it was asked for, so a call that takes no time is the worst case.
 */
#define EPOCH_LEASE 2
#define MARGIN      (EPOCH_LEASE + 2)
#define FENCE_LEASE (MARGIN + 1)
#define NONE        2
#define down(t)     t = (t > 0 -> t - 1 : 0)
#define raise(t, v) t = (t > v -> t : v)

byte row;                                  /* the cached row: the number of commits */

byte epoch = 1, home;                      /* the epoch row */
byte closed, draining;
byte fencesLeft;                           /* until a FenceLease after the lease's end */
#define leased (fencesLeft > FENCE_LEASE -> fencesLeft - FENCE_LEASE : 0)

byte seq[2];                               /* Redis, by history */
bool fenced;
byte fenceIn, fenceLeft;

byte readerEpoch, readerHome, readerLease;

mtype = { idle, acquiring, holding, inFlight, orphaned, ended, unloaded, stamped, stored };
mtype writer = idle;
byte expires, safe, wait;                  /* the guard */
bool closing, tickDue;
bool locked;                               /* its transaction holds the epoch row */

mtype entry = unloaded;
byte entryEpoch, stamp, value;

/* Epochs are random: a new one is one that nobody holds. */
inline newEpoch() {
#ifndef WITHOUT_EPOCH_CHECK
  epoch = 1;
  do :: epoch == readerEpoch || epoch == entryEpoch -> epoch++ :: else -> break od;
#endif
  skip
}

/* Rules 2 to 4 of Arbiter. */
inline renew(history, closes) {
  if
  :: closes && closed == 0 -> newEpoch(); draining = leased
  :: else
  fi;
  if
#ifdef WITHOUT_UNCONFIRMED_HOME
  :: history != NONE && history != home ->
#else
  :: history != NONE && history != home && leased == 0 ->
#endif
     newEpoch(); home = history;
#ifndef WITHOUT_QUARANTINE
     raise(closed, fencesLeft)
#endif
  :: else
  fi;
  if :: history != NONE && history == home -> fencesLeft = EPOCH_LEASE + FENCE_LEASE :: else fi;
  if :: closes -> raise(closed, FENCE_LEASE) :: else fi
}

/* Rule 1. */
inline loseRow() {
  newEpoch(); home = NONE;
#ifdef WITHOUT_LOST_ROW_WAIT
  fencesLeft = 0; draining = 0; closed = 0
#else
  fencesLeft = EPOCH_LEASE + FENCE_LEASE; draining = EPOCH_LEASE; closed = fencesLeft
#endif
}

inline reach(h) { if :: h = 0 :: h = 1 :: h = NONE fi }

/* Guard.reviewLocked, after a renewal that reported history h. */
inline review(h) {
  if
  :: closing -> if :: safe > 0 && draining < safe -> raise(safe, closed) :: else fi
  :: else ->
#ifdef WITHOUT_RENEWED_EPOCH_LEASE
     raise(safe, expires);
#else
     if :: safe > 0 && h == home && home == fenceIn -> raise(safe, expires) :: else fi;
#endif
#ifndef WITHOUT_TAKE_OVER
     closing = expires == 0 || safe < MARGIN
#endif
  fi
}

/* keeper.tick */
inline keep(h) {
#ifndef WITHOUT_RENEWAL
  reach(h);
  if
  :: expires > 0 && h == fenceIn && fenced -> fenceLeft = FENCE_LEASE; expires = FENCE_LEASE
  :: expires > 0 && h != NONE && !(h == fenceIn && fenced) ->
#ifdef WITHOUT_MISSING_FENCE_CHECK
     expires = FENCE_LEASE; h = fenceIn
#else
     expires = 0
#endif
  :: else
  fi;
  renew(h, closing); review(h);
  if :: closing -> renew(h, true); review(h) :: else fi;
#endif
  tickDue = false
}

inline lift() { fenced = false; fenceLeft = 0; seq[fenceIn]++ }

#ifdef WITHOUT_ROW_LOCK
#define unlocked true
#else
#define unlocked (!locked)
#endif

active proctype world() {
  byte h;
end:
  do
  :: d_step {
       !tickDue && !(writer == orphaned && safe <= 1) ->
       down(closed); down(draining); down(fencesLeft); down(fenceLeft);
       down(readerLease); down(expires); down(safe); down(wait);
       if :: readerLease == 0 -> readerEpoch = 0; readerHome = 0 :: else fi;
       tickDue = writer == inFlight || writer == acquiring && closing
     }

  /* Other processes, and faults. */
  :: atomic { unlocked -> reach(h); renew(h, false); h = 0 }
  :: atomic { unlocked -> reach(h); renew(h, true); h = 0 }
  :: d_step { unlocked -> loseRow() }
  :: d_step { fenced && fenceLeft == 0 ->
#ifdef WITHOUT_EXPIRY_RECORD
       fenced = false
#else
       lift()
#endif
     }
#ifdef WITHOUT_HISTORY_ID
  :: d_step { fenced -> fenced = false; seq[fenceIn] = 0 }
#endif

  /* The reader. */
  :: d_step { unlocked && home != NONE && closed == 0 ->
       renew(home, false); readerEpoch = epoch; readerHome = home; readerLease = EPOCH_LEASE }
  :: d_step { entry == unloaded && readerLease > 0 ->
       entryEpoch = readerEpoch; stamp = seq[readerHome]; entry = stamped }
  :: d_step { entry == stamped -> value = row; entry = stored }
  :: atomic { entry == stored && readerLease > 0 && entryEpoch == readerEpoch ->
#ifdef WITHOUT_HOME_CHECK
       if :: h = 0 :: h = 1 fi;
#else
       h = readerHome;
#endif
       if
       :: !(fenced && fenceIn == h) && seq[h] <= stamp ->
          assert(value == row);
#ifdef WITNESS
          assert(value == 0)
#endif
       :: else
       fi;
       h = 0
     }

  /* The writer: Guard.acquire, by a fence or by a closure. */
  :: atomic { writer == idle ->
       if :: fenceIn = 0 :: fenceIn = 1 fi;
       fenced = true; seq[fenceIn]++; fenceLeft = FENCE_LEASE; expires = FENCE_LEASE; writer = acquiring }
  :: d_step { writer == acquiring && !closing && expires >= MARGIN &&
#ifndef WITHOUT_BACKING
       home == fenceIn && leased > 0 &&
#endif
       true -> safe = expires; writer = inFlight }
  :: atomic { (writer == idle || writer == acquiring) && !closing ->
       reach(h); renew(h, true); h = 0;
       closing = true; safe = closed; writer = acquiring;
#ifndef WITHOUT_DRAIN
       wait = draining
#endif
     }
  :: d_step { writer == acquiring && closing && wait == 0 && safe > EPOCH_LEASE -> writer = inFlight }
  :: atomic { tickDue -> keep(h); h = 0 }
  :: d_step { writer == inFlight -> writer = orphaned; tickDue = false; closing = false; expires = 0 }
  :: d_step { writer == inFlight || writer == orphaned ->
       row++; writer = ended; tickDue = false; closing = false; expires = 0; safe = 0 }
  :: d_step { writer == ended && fenced -> lift() }

  /* Node.closeWithin. Nobody sees the row before the commit, and nothing is renewed. */
  :: d_step { (writer == idle || writer == acquiring) && !closing ->
       renew(NONE, true); locked = true; expires = 0; wait = draining; writer = holding }
  :: d_step { writer == holding && wait == 0 -> row++; locked = false; writer = ended }
  od
}
