package repository

import (
	"context"
	"errors"
	"reflect"
	"slices"

	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin/callbacks"
	"github.com/cacheplugin/cacheplugin/internal/engine"
)

// idsPerStatement is well within the arguments that a statement can have.
const idsPerStatement = 5000

var rowwise callbacks.Option = func(o *engine.Options) { o.Rowwise = true }

// GetMany returns what [Repository.Get] finds for each id, in the order asked: an
// absent id is left out, and a repeated one is there each time.
//
// The plugin caches each row and each absence by itself. What memory lacks costs one
// call to Redis and at most one statement, for every 5,000 ids.
func (r *Repository[T, ID]) GetMany(ctx context.Context, ids []ID) ([]T, error) {
	ids = r.possible(ids)
	all := []T{}
	for chunk := range slices.Chunk(ids, idsPerStatement) {
		values := make([]any, len(chunk))
		for i, id := range chunk {
			values[i] = id
		}
		var rows []T
		err := r.having(ctx, values...).Clauses(rowwise).Find(&rows).Error
		if err == nil && !r.inOrder(ctx, rows, chunk) {
			rows, err = r.arrange(ctx, rows, chunk)
		}
		switch {
		case err != nil:
			return nil, err
		case len(chunk) == len(ids):
			return rows, nil
		}
		all = append(all, rows...)
	}
	return all, nil
}

// possible returns the ids that a row could have, as the database spells them.
func (r *Repository[T, ID]) possible(ids []ID) []ID {
	if !r.key.uuidText {
		return ids
	}
	kept := make([]ID, 0, len(ids))
	for _, id := range ids {
		if id, ok := r.key.canonical(id); ok {
			kept = append(kept, id)
		}
	}
	return kept
}

func (r *Repository[T, ID]) idOf(ctx context.Context, row *T) ID {
	id, _ := r.key.of(ctx, reflect.ValueOf(row).Elem())
	return id
}

// inOrder reports whether rows are the answer as they are, as those from memory will be.
func (r *Repository[T, ID]) inOrder(ctx context.Context, rows []T, ids []ID) bool {
	if len(rows) != len(ids) {
		return false
	}
	for i := range rows {
		if r.idOf(ctx, &rows[i]) != ids[i] {
			return false
		}
	}
	return true
}

// arrange puts rows in the order of ids. The database's equality may be wider than
// Go's, so wherever the rows hint at that, it is asked about the id in doubt.
func (r *Repository[T, ID]) arrange(ctx context.Context, rows []T, ids []ID) ([]T, error) {
	byID := make(map[ID]*T, len(ids))
	for _, id := range ids {
		byID[id] = nil
	}
	unasked, outlines := false, map[string]bool{}
	for i := range rows {
		id := r.idOf(ctx, &rows[i])
		if _, asked := byID[id]; !asked {
			unasked = true
		}
		byID[id] = &rows[i]
		if shape := outline(id); shape != "" {
			outlines[shape] = true
		}
	}

	arranged := make([]T, 0, len(rows))
	for _, id := range ids {
		if row := byID[id]; row != nil {
			arranged = append(arranged, *row)
		} else if unasked || outlines[outline(id)] {
			switch row, err := r.Get(ctx, id); {
			case err == nil:
				arranged = append(arranged, row)
			case !errors.Is(err, gorm.ErrRecordNotFound):
				return nil, err
			}
		}
	}
	return arranged, nil
}
