package cacheplugin

import (
	"context"
	"database/sql"
	"fmt"
	"maps"
	"slices"

	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin/callbacks"
	"github.com/cacheplugin/cacheplugin/internal/engine"
	"github.com/cacheplugin/cacheplugin/internal/jobs"
	"github.com/cacheplugin/cacheplugin/internal/postgres"
)

// An installation is a plugin at work under one *gorm.DB.
type installation struct {
	db      *gorm.DB
	pool    *sql.DB
	config  engine.Config
	engine  *engine.Engine
	adapter *callbacks.Adapter
	jobs    *jobs.Queue

	database   string
	byDatabase map[string]*engine.Engine // covered by Plugin.mu
}

func install(ctx context.Context, db *gorm.DB, config Config) (_ *installation, err error) {
	if name := db.Name(); name != postgres.Dialect {
		return nil, fmt.Errorf("the dialect is %q, and only PostgreSQL is supported; Config.Disabled runs plain GORM on any", name)
	}
	in := &installation{db: db}
	if in.pool, err = callbacks.Check(db); err != nil {
		return nil, err
	}
	if in.config, err = config.resolve(ctx, db); err != nil {
		return nil, err
	}
	server, err := postgres.Identify(ctx, in.pool)
	if err != nil {
		return nil, fmt.Errorf("reaching PostgreSQL: %w", err)
	}
	if server.Standby {
		return nil, fmt.Errorf("the database is a standby, which may lag; open the primary, and add replicas with dbresolver")
	}
	if in.engine, err = engine.Start(ctx, in.config, in.pool); err != nil {
		return nil, err
	}
	in.database, in.byDatabase = server.Database, map[string]*engine.Engine{server.Database: in.engine}
	in.adapter, in.jobs = callbacks.New(), in.engine.NewQueue()
	if err := in.adapter.Attach(db, in.pool, in.engine, callbacks.ShareAll); err != nil {
		in.adapter.Close()
		_ = in.engine.Close(ctx) // err is the cause
		return nil, err
	}
	return in, nil
}

// attachOther takes in a source or a replica of dbresolver's.
func (in *installation) attachOther(ctx context.Context, db *gorm.DB) error {
	pool, err := callbacks.Pool(db)
	if err != nil {
		return err
	}
	if db.Name() != postgres.Dialect {
		return in.adapter.Attach(db, pool, nil, callbacks.ShareNothing)
	}
	server, err := postgres.Identify(ctx, pool)
	if err != nil {
		return fmt.Errorf("reaching PostgreSQL: %w", err)
	}
	sharing := callbacks.ShareNothing
	if server.Database == in.database {
		sharing, err = in.sharingWith(ctx, pool, server)
	} else if in.byDatabase[server.Database] == nil && !server.Standby {
		err = in.joinOtherDatabase(ctx, pool, server)
	}
	if err != nil {
		return err
	}
	return in.adapter.Attach(db, pool, in.byDatabase[server.Database], sharing)
}

func (in *installation) sharingWith(ctx context.Context, pool *sql.DB, server postgres.Server) (callbacks.Sharing, error) {
	session, err := postgres.Sample(ctx, pool)
	switch cached := in.engine.Session(); {
	case session == cached:
		return callbacks.ShareAll, err
	case session.Settings == cached.Settings && server.Standby:
		return callbacks.ShareUnscoped, err
	}
	return callbacks.ShareNothing, err
}

// joinOtherDatabase has writes to another database invalidate its cache, if someone
// keeps one. Its reads are not cached here: it may be a logical replica, whose
// changes nobody announces.
func (in *installation) joinOtherDatabase(ctx context.Context, pool *sql.DB, server postgres.Server) error {
	cached, err := postgres.NewEpoch(pool, in.config.Schema).Exists(ctx)
	if err != nil || !cached {
		return err
	}
	config := in.config
	config.Control, config.Tables, config.Functions, config.MemoryBytes = nil, nil, nil, 0
	config.WatchEvery = 0
	e, err := engine.Start(ctx, config, pool)
	if err == nil {
		in.byDatabase[server.Database] = e
	}
	return err
}

func (in *installation) engines() []*engine.Engine { return slices.Collect(maps.Values(in.byDatabase)) }
