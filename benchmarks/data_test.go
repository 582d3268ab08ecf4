package benchmarks

import (
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/google/uuid"
	"gorm.io/gorm"
)

const (
	rowCount    = 10_000
	tenantCount = 200
)

// Member is the row of the targets: eleven columns.
type Member struct {
	ID        int64
	TenantID  int64   `gorm:"index"`
	Tenant    *Tenant `json:"-"`
	Email     string  `gorm:"uniqueIndex"`
	Name      string
	Bio       string
	Score     float64 `gorm:"type:double precision"`
	Active    bool
	Version   int64
	CreatedAt time.Time
	UpdatedAt time.Time
	DeletedAt gorm.DeletedAt
}

type Tenant struct {
	ID      int64
	Name    string
	Members []Member
}

type Document struct {
	ID     uuid.UUID       `gorm:"type:uuid"`
	Body   json.RawMessage `gorm:"type:jsonb"`
	Labels []string        `gorm:"serializer:json"`
}

type Event struct {
	ID       int64
	MemberID int64 `gorm:"index"`
	Note     string
}

func tenantOf(id int64) int64 { return (id-1)%tenantCount + 1 }

func documentID(n int) uuid.UUID { return uuid.MustParse(fmt.Sprintf("%032x", n)) }

func fill(db *gorm.DB) error {
	return errors.Join(db.AutoMigrate(&Tenant{}, &Member{}, &Document{}, &Event{}), db.Exec(fmt.Sprintf(`
		INSERT INTO tenants SELECT i, 'Tenant ' || i FROM generate_series(1, %[2]d) i;
		INSERT INTO members SELECT i, (i - 1) %% %[2]d + 1, 'member' || i || '@example.com', 'Member ' || i,
			md5(i::text) || md5((-i)::text), i / 7.0, i %% 3 > 0, 0, now(), now() FROM generate_series(1, %[1]d) i;
		INSERT INTO documents SELECT lpad(to_hex(i), 32, '0')::uuid, jsonb_build_object('n', i, 'text', repeat('word ', 40)),
			'["a", "b"]' FROM generate_series(0, 999) i;
		ANALYZE`, rowCount, tenantCount)).Error)
}
