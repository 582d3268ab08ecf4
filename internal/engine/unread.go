package engine

import (
	"context"
	"slices"
	"time"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/wait"
)

// A table that this process does not cache, and writes often, gets a standing fence
// in place of one for each commit. That is safe whatever other processes do, and
// costs those that cache the table their hits. So a read that meets a fence leaves
// a note, and a table with a recent note gets none.
const (
	standEvery = time.Second
	// busyCommits within standEvery make a table worth a standing fence.
	busyCommits = 20
	// wantedFor is how long a note keeps standing fences off a table.
	wantedFor = time.Hour
)

// wanted is the note that a read of table has met a fence.
func wanted(table consistency.Tag) consistency.Tag { return table.Sub("") }

// meetsFence reports whether a commit to deps is under way, and if so leaves the note.
func (e *Engine) meetsFence(view consistency.View, deps []consistency.Dependency) bool {
	_, fenced := view.Version(deps)
	if fenced {
		for _, dep := range deps {
			e.attempts.noteTag(wanted(dep.Table))
		}
	}
	return fenced
}

// countUnread counts a commit that writes only to tables which this process does not cache.
func (e *Engine) countUnread(changes *consistency.Changes) {
	unread := e.catalog.Load().unread
	for table := range changes.Tables {
		if unread[table] == nil {
			return
		}
	}
	for table := range changes.Tables {
		if unread[table].Add(1) == 1 {
			wait.Wake(e.unreadWritten)
		}
	}
}

func (e *Engine) keepStandingFence(ctx context.Context) {
	defer e.node.Stand(ctx, nil)
	for standing := false; ; {
		if !standing {
			select {
			case <-e.unreadWritten:
			case <-ctx.Done():
			}
		}
		if wait.Sleep(ctx, standEvery) != nil {
			return
		}
		tables := e.busyAndUnwanted(ctx)
		e.node.Stand(ctx, tables)
		standing = len(tables) > 0
	}
}

func (e *Engine) busyAndUnwanted(ctx context.Context) (tables []consistency.Tag) {
	for table, commits := range e.catalog.Load().unread {
		if commits.Swap(0) >= busyCommits {
			tables = append(tables, table)
		}
	}
	if len(tables) == 0 {
		return nil
	}
	noted, err := e.attemptsSince(ctx, e.node.Now()-wantedFor)
	return slices.DeleteFunc(tables, func(table consistency.Tag) bool { return err != nil || noted[wanted(table)] != 0 })
}
