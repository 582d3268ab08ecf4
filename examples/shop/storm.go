package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cacheplugin/cacheplugin"
)

const (
	clients     = 200
	stormLength = 4 * time.Second
)

// A storm is one way to get past a cache.
type storm struct {
	name, about string
	path        func() string
	status      int
	before      func(context.Context, *cacheplugin.Plugin) error
}

var storms = []storm{
	{
		name: "penetration", about: "random ids that no product has, some of them negative",
		path:   func() string { return fmt.Sprint("/products/", (1e6+rand.Int64N(1e9))*[]int64{-1, 1, 1, 1}[rand.N(4)]) },
		status: http.StatusNotFound,
	},
	{
		name: "breakdown", about: "one costly page, which expires every second",
		path:   func() string { return "/bestsellers" },
		status: http.StatusOK,
	},
	{
		name: "avalanche", about: fmt.Sprint(stockedProducts, " cached products, all dropped at once"),
		path:   func() string { return fmt.Sprint("/products/", 1+rand.N(stockedProducts)) },
		status: http.StatusOK,
		before: func(ctx context.Context, cache *cacheplugin.Plugin) error {
			return errors.Join(cache.Warm(ctx, &Product{}, cacheplugin.WarmOptions{}), cache.Invalidate(ctx, &Product{}))
		},
	},
}

func (at site) storms(ctx context.Context) error {
	fmt.Printf("%d clients for %v at two instances, each with %d connections to PostgreSQL.\n", clients, stormLength, poolSize)
	fmt.Println("Peak is the most statements that one instance ran at once.")
	for _, s := range storms {
		fmt.Printf("\n%s: %s\n%-12s %9s %11s %5s %9s %9s\n", s.name, s.about, "", "requests", "statements", "peak", "p50", "p99")
		for _, cached := range []bool{false, true} {
			if err := at.weather(ctx, s, cached); err != nil {
				return fmt.Errorf("%s: %w", s.name, err)
			}
		}
	}
	return nil
}

func (at site) weather(ctx context.Context, s storm, cached bool) (err error) {
	var fleet [2]*instance
	for i := range fleet {
		if fleet[i], err = at.start(ctx, cached); err != nil {
			return err
		}
		defer fleet[i].close()
	}
	if s.before != nil {
		if err := s.before(ctx, fleet[0].cache); err != nil {
			return err
		}
	}
	a, b := fleet[0].counter, fleet[1].counter
	a.Reset()
	b.Reset()
	times, err := s.drive(ctx, fleet[0].server.URL, fleet[1].server.URL)
	if err != nil {
		return err
	}
	slices.Sort(times)
	percentile := func(p int) string { return fmt.Sprintf("%.1f ms", times[len(times)*p/100].Seconds()*1000) }
	fmt.Printf("%-12s %9d %11d %5d %9s %9s\n", map[bool]string{false: "plain GORM", true: "cacheplugin"}[cached],
		len(times), a.Count()+b.Count(), max(a.Peak(), b.Peak()), percentile(50), percentile(99))
	return nil
}

// drive returns how long each request took. Any unexpected answer ends it.
func (s storm) drive(ctx context.Context, urls ...string) ([]time.Duration, error) {
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: clients}, Timeout: time.Minute}
	defer client.CloseIdleConnections()
	group, ctx := errgroup.WithContext(ctx)
	times, end := make([][]time.Duration, clients), time.Now().Add(stormLength)
	for i := range times {
		group.Go(func() error {
			for start := time.Now(); start.Before(end); start = time.Now() {
				if err := s.request(ctx, client, urls[i%len(urls)]+s.path()); err != nil {
					return err
				}
				times[i] = append(times[i], time.Since(start))
			}
			return nil
		})
	}
	err := group.Wait()
	return slices.Concat(times...), err
}

func (s storm) request(ctx context.Context, client *http.Client, url string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != s.status {
		return fmt.Errorf("%s answered %s", url, response.Status)
	}
	_, err = io.Copy(io.Discard, response.Body)
	return err
}
