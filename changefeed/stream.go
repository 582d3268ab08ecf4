package changefeed

import (
	"context"
	"errors"
	"time"
	"unicode/utf8"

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
	engine     *engine.Engine
	conn       *pgconn.PgConn
	unicode    bool // the database's encoding is UTF-8
	identities *identities
	received   pglogrepl.LSN

	// The transaction that is being decoded, if any, and the catalog for it.
	current *commit
	catalog *plan.Catalog
}

// A commit is a transaction that has been decoded, and may not be visible yet.
type commit struct {
	xid     uint32
	assumed map[assumption]bool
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
	switch l := parseLine(s.text(record.WALData)); {
	case l.kind == userMessage:
	case l.kind == beginning && s.current == nil:
		s.current = &commit{xid: l.xid, assumed: map[assumption]bool{}}
		s.catalog = s.engine.BeginOutside(ctx, &s.current.Pending)
	case l.kind == beginning, s.current == nil, l.kind == committing && l.xid != s.current.xid:
		return errors.New("test_decoding has sent a line out of order") // the next slot invalidates everything
	case l.kind == committing:
		s.received = max(s.received, record.WALStart)
		if !s.current.Changes.Empty() {
			select {
			case commits <- s.current:
			case <-ctx.Done():
			}
		}
		s.current = nil
	case l.kind == unreadable:
		s.current.Changes.AddEverything()
	default:
		for _, name := range l.tables {
			s.add(name, &l)
		}
	}
	return nil
}

// text makes invalid whatever is not ASCII, unless it is UTF-8. Lines come in the
// database's encoding, and must not pass for another name or value.
func (s *stream) text(data []byte) string {
	if !s.unicode {
		for i, b := range data {
			if b >= utf8.RuneSelf {
				data[i] = 0xff
			}
		}
	}
	return string(data)
}

// add records what a line does to one of its tables.
func (s *stream) add(name tableName, l *line) {
	changes := &s.current.Changes
	switch table, found := s.catalog.Root(name.schema, name.name); {
	case !found: // DDL that nobody has announced yet
		changes.AddSchema()
	case table.Bypass != "":
	case l.kind == rewriting:
		changes.Add(table.Tag)
	default:
		changes.Add(table.Tag, l.keys(table, func() identity {
			id := s.identities.of(name)
			s.current.assumed[assumption{name, id.version, table.Tag}] = true
			return id
		})...)
	}
}
