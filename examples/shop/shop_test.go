package main

import (
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestAnOrderShowsOnEveryInstance(t *testing.T) {
	at := site{testenv.Database(t), testenv.RedisAddr(t)}
	require.NoError(t, at.stock())
	start := func(cached bool) *instance {
		in, err := at.start(t.Context(), cached)
		require.NoError(t, err)
		t.Cleanup(in.close)
		return in
	}
	a, b, plain := start(true), start(true), start(false)
	get := func(in *instance, path string) string {
		response, err := in.server.Client().Get(in.server.URL + path)
		require.NoError(t, err)
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		return response.Status + string(body)
	}
	require.Equal(t, get(plain, "/bestsellers"), get(b, "/bestsellers"))

	for _, want := range []int{http.StatusOK, http.StatusConflict} {
		for _, path := range []string{"/products/1", "/products/0", "/products/x", "/products?ids=3,0,1", "/categories", "/categories/2/products", "/orders/50001"} {
			require.Equal(t, get(plain, path), get(b, path))
		}
		response, err := a.server.Client().Post(a.server.URL+"/orders", "application/json", strings.NewReader(`{"ProductID": 1, "Quantity": 600}`))
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		require.Equal(t, want, response.StatusCode)
	}
	require.Contains(t, get(b, "/products/1"), `"Stock":400`)
	for tries := 0; b.counter.Count() > 0; tries++ {
		require.Less(t, tries, 1000, "a product never hit")
		b.counter.Reset()
		get(b, "/products/1")
	}
}
