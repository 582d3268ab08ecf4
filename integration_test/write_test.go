package integration_test

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestWriteIsSeenAtOnceByAnotherInstance(t *testing.T) {
	t.Parallel()
	eachMode(t, func(t *testing.T, mode func(*setup)) {
		w := newShop(t)
		a, b := w.start(mode), w.start(mode)
		_, statements := same(a, byID[User](1))
		require.Equal(t, 1, statements)
		hit(a, byID[User](1))
		hit(b, byID[User](1))
		warm(b, byID[User](2))

		rename(t, a.DB, 1, "anna")
		user, _ := same(b, byID[User](1))
		require.Equal(t, "anna", user.Name)
		warm(a, byID[User](1))
		hit(b, byID[User](2))
	})
}
