package consistency_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

// loader                 writer
// stamp                  fence
// SELECT sees old
//
//	COMMIT, lift
//
// store
func TestWhatIsLoadedBeforeOrUnderAFenceIsDead(t *testing.T) {
	f := newFleet(t)
	reader, writer := f.join(), f.join()
	before := reader.serving().Stamp()
	guard := writer.protect()
	during := reader.eventually("saw the fence", func(v consistency.View) bool { return v.Stamp() != before }).Stamp()
	assert.False(t, reader.serves(during))
	guard.Release()
	view := reader.serving()
	assert.False(t, view.Valid(before, onUser))
	assert.False(t, view.Valid(during, onUser))
	assert.True(t, view.Valid(before, []consistency.Dependency{{Table: consistency.TableTag("orders")}}))
}

//	reader                     writer
//	catches up, with a lease
//	                           fence, COMMIT
//	trusts its mirror
//
// The reader may be the writer's own process, whose lease nobody waits for.
func TestNoReadLeaseOutlastsTheWaitOfAWriter(t *testing.T) {
	f := newFleet(t)
	reader, writer := f.join(), f.join()
	for deadline := time.Now().Add(patience); writer.Status().LeaseWaits < 30; {
		require.True(t, time.Now().Before(deadline), "the reader never held a lease")
		reader.serving()
		writer.lease()
		reader.lease()
		guard := writer.protect()
		require.False(t, writer.caches())
		require.False(t, reader.caches())
		guard.Release()
	}
}

func TestAFenceBehindAnOldOneDoesNotWait(t *testing.T) {
	f := newFleet(t)
	reader, writer := f.join(), f.join()
	first := writer.protect()
	time.Sleep(5 * time.Millisecond) // the longest read lease
	waits := writer.Status().LeaseWaits
	for range 50 {
		reader.lease()
		next := writer.protect()
		first.Release()
		first = next
		require.False(t, reader.caches())
	}
	assert.Equal(t, waits, writer.Status().LeaseWaits)
	first.Release()
	reader.serving()
}

func TestANewProcessSeesOpenFencesAndOldStamps(t *testing.T) {
	f := newFleet(t)
	writer := f.join()
	var other consistency.Changes
	other.Add(consistency.TableTag("orders"))
	stamp := writer.serving().Stamp()
	guard, err := writer.Protect(t.Context(), &other, stamp)
	require.NoError(t, err)
	defer guard.Release()

	view := f.join().serving()
	assert.True(t, view.Valid(stamp, onUser))
	_, fenced := view.Version([]consistency.Dependency{{Table: consistency.TableTag("orders")}})
	assert.True(t, fenced)
}

// writer                 reader
// fence, sends COMMIT
// dies
//
//	the fence expires; loads the old row
//
// the COMMIT lands
//
//	the second delete kills the entry
func TestTheSecondDeleteOutlivesItsWriter(t *testing.T) {
	f := newFleet(t)
	f.deleteDelay = 3 * time.Second
	reader, writer := f.join(), f.join()
	writer.protect()
	writer.Close(t.Context())
	expired := reader.serving().Stamp()
	view := reader.eventually("deleted again", func(v consistency.View) bool { return !v.Valid(expired, onUser) })
	assert.Equal(t, consistency.Stamp{Epoch: expired.Epoch, Seq: 3}, view.Stamp())
}

func TestChangesFromAnOldCatalogAreWidened(t *testing.T) {
	f := newFleet(t)
	migrator, writer := f.join(), f.join()
	basis := writer.serving().Stamp()
	var ddl consistency.Changes
	ddl.AddSchema()
	require.NoError(t, migrator.Invalidate(t.Context(), &ddl))

	changes := userChange()
	guard, err := writer.Protect(t.Context(), changes, basis)
	require.NoError(t, err)
	guard.Release()
	assert.True(t, changes.Everything())
	assert.True(t, writer.SchemaMoved(basis))
}

func TestACommitInFlightRenewsItsFence(t *testing.T) {
	f := newFleet(t)
	reader, writer := f.join(), f.join()
	guard := writer.protect()
	reader.neverCaches()
	guard.Release()
	reader.serving()
}

// writer                     reader
// fence, sends COMMIT
// loses Redis
//
//	the fence expires; loads the old row
//
// the COMMIT lands
func TestAClosureTakesOverFromAFenceThatCannotBeRenewed(t *testing.T) {
	f := newFleet(t)
	reader, writer := f.join(), f.join()
	before := reader.serving().Stamp()
	guard := writer.protect()
	writer.redis.Hang()
	reader.neverCaches()
	assert.Contains(t, reader.Status().Closed, "the fence of a commit in flight cannot be renewed")
	guard.Release()
	writer.redis.Heal()
	assert.NotEqual(t, before.Epoch, reader.serving().Stamp().Epoch)
}

// The writer wants a closure and cannot have it, so its fence is all there is.
func TestAFenceIsRenewedWhileTheEpochRowIsOutOfReach(t *testing.T) {
	f := newFleet(t)
	reader, writer := f.join(), f.join()
	guard := writer.protect()
	writer.row.cut.Store(true)
	reader.neverCaches()
	writer.row.cut.Store(false)
	guard.Release()
	reader.serving()
}

func TestAGuardThatLapsedInvalidatesAgain(t *testing.T) {
	f := newFleet(t)
	reader, writer := f.join(), f.join()
	guard := writer.protect()
	writer.row.cut.Store(true)
	writer.redis.Refuse()
	loaded := reader.serving().Stamp()
	writer.row.cut.Store(false)
	guard.Release()
	assert.False(t, reader.serves(loaded))
}

// reader                     writer
// renews its epoch lease
//
//	cannot fence, closes, COMMIT
//
// serves under its lease
func TestAClosureOutwaitsTheEpochLeasesOfOthers(t *testing.T) {
	f := newFleet(t)
	reader, writer := f.join(), f.join()
	before := reader.serving().Stamp()
	reader.row.cut.Store(true) // it does not hear of the closure
	writer.redis.Refuse()
	guard := writer.protect()
	assert.False(t, reader.caches())
	guard.Release()

	reader.row.cut.Store(false)
	writer.redis.Heal()
	assert.False(t, reader.serving().Valid(before, onUser))
}

func TestAWriterThatStillCannotFenceKeepsItsClosure(t *testing.T) {
	f := newFleet(t)
	reader, writer := f.join(), f.join()
	writer.redis.Refuse()
	writer.protect().Release()
	reader.neverCaches()
}

func TestAProcessOnAnotherRedisDoesNotTakeTheHome(t *testing.T) {
	f := newFleet(t)
	reader := f.join()
	before := reader.serving().Stamp()
	f.redisAddr = testenv.StartRedis(t).Addr
	stray := f.start()
	for end := time.Now().Add(2 * consistency.EpochLease); time.Now().Before(end); time.Sleep(5 * time.Millisecond) {
		require.False(t, stray.caches())
	}
	assert.Equal(t, before, reader.serving().Stamp())

	guard := stray.protect()
	assert.False(t, reader.caches())
	guard.Release()
}

func TestAWriteWithNeitherFenceNorClosureIsRefused(t *testing.T) {
	f := newFleet(t)
	writer := f.join()
	writer.row.cut.Store(true)
	writer.redis.Refuse()
	_, err := writer.Protect(t.Context(), userChange(), consistency.AnySchema)
	require.ErrorIs(t, err, consistency.ErrUnprotected)

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = writer.Protect(ctx, userChange(), consistency.AnySchema)
	require.ErrorIs(t, err, context.Canceled)
}
