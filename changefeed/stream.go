package changefeed

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/cacheplugin/cacheplugin/internal/engine"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
)

const (
	// confirmEvery is how often the server is told that it may drop the WAL so far.
	confirmEvery = time.Second
	// silenceLimit is how long either end waits for the other before it hangs up.
	silenceLimit = 30 * time.Second
)

// A stream is one replication connection, with its slot.
type stream struct {
	engine    *engine.Engine
	conn      *pgconn.PgConn
	relations map[uint32]*pglogrepl.RelationMessage
	received  pglogrepl.LSN

	// The transaction that is being decoded, and the catalog for it.
	current *commit
	catalog *plan.Catalog
}

// A commit is a transaction that has been decoded, and may not be visible yet.
type commit struct {
	xid uint32
	engine.Pending
}

func (s *stream) close() {
	ctx, cancel := context.WithTimeout(context.Background(), callLimit)
	defer cancel()
	_ = s.conn.Close(ctx) // the socket is closed in any case
}

// read decodes until the stream fails. It confirms what it has merely received,
// because a temporary slot is never read twice.
func (s *stream) read(ctx context.Context, commits chan<- *commit) error {
	for heard := time.Now(); time.Since(heard) < silenceLimit; {
		answered, err := s.readFor(ctx, confirmEvery, commits)
		if err != nil {
			return err
		}
		if answered {
			heard = time.Now()
		}
		status := pglogrepl.StandbyStatusUpdate{WALWritePosition: s.received, ReplyRequested: true}
		if err := pglogrepl.SendStandbyStatusUpdate(ctx, s.conn, status); err != nil {
			return err
		}
	}
	return errors.New("PostgreSQL has fallen silent")
}

func (s *stream) readFor(ctx context.Context, period time.Duration, commits chan<- *commit) (heard bool, err error) {
	receiving, cancel := context.WithTimeout(ctx, period)
	defer cancel()
	for ; ; heard = true {
		message, err := s.conn.ReceiveMessage(receiving)
		if err != nil {
			if receiving.Err() != nil && !s.conn.IsClosed() {
				err = ctx.Err()
			}
			return heard, err
		}
		switch message := message.(type) {
		case *pgproto3.CopyData:
			err = s.receive(ctx, message.Data, commits)
		case *pgproto3.ErrorResponse:
			err = pgconn.ErrorResponseToPgError(message)
		case *pgproto3.CopyDone, *pgproto3.CommandComplete:
			err = errors.New("PostgreSQL has ended the stream")
		}
		if err != nil {
			return heard, err
		}
	}
}

func (s *stream) receive(ctx context.Context, data []byte, commits chan<- *commit) error {
	if len(data) > 0 && data[0] == pglogrepl.PrimaryKeepaliveMessageByteID {
		keepalive, err := pglogrepl.ParsePrimaryKeepaliveMessage(data[1:])
		s.received = max(s.received, keepalive.ServerWALEnd)
		return err
	}
	record, err := pglogrepl.ParseXLogData(data[min(1, len(data)):])
	if err != nil || len(record.WALData) == 0 {
		return err
	}
	message, err := pglogrepl.Parse(record.WALData)
	if err != nil {
		return fmt.Errorf("decoding a change: %w", err)
	}
	switch m := message.(type) {
	case *pglogrepl.RelationMessage:
		s.relations[m.RelationID] = m
	case *pglogrepl.BeginMessage:
		s.current = &commit{xid: m.Xid}
		s.catalog = s.engine.BeginOutside(ctx, &s.current.Pending)
	case *pglogrepl.InsertMessage:
		s.add(m.RelationID, &rowChange{after: m.Tuple, inserted: true})
	case *pglogrepl.UpdateMessage:
		s.add(m.RelationID, &rowChange{before: m.OldTuple, after: m.NewTuple})
	case *pglogrepl.DeleteMessage:
		s.add(m.RelationID, &rowChange{before: m.OldTuple})
	case *pglogrepl.TruncateMessage:
		for _, id := range m.RelationIDs {
			s.add(id, nil)
		}
	case *pglogrepl.CommitMessage:
		s.received = max(s.received, m.TransactionEndLSN)
		if !s.current.Changes.Empty() {
			select {
			case commits <- s.current:
			case <-ctx.Done():
			}
		}
	}
	return nil
}

// add records a change to one row, or with nil to all of them.
func (s *stream) add(relationID uint32, row *rowChange) {
	relation, changes := s.relations[relationID], &s.current.Changes
	var table *plan.Table
	if relation != nil {
		table, _ = s.catalog.Root(relation.Namespace, relation.RelationName)
	}
	switch {
	case table == nil: // DDL that nobody has announced yet
		changes.AddSchema()
	case table.Bypass != "":
	case row == nil:
		changes.Add(table.Tag)
	default:
		changes.Add(table.Tag, row.keys(table, relation)...)
	}
}
