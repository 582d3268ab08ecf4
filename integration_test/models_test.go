package integration_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
)

type Company struct {
	ID   int64
	Name string
}

type Role struct {
	ID    int64
	Name  string
	Users []User `gorm:"many2many:user_roles"`
}

type Order struct {
	ID     int64
	UserID int64 `gorm:"index"`
	Total  int
}

type User struct {
	ID        int64
	Name      string
	Email     string `gorm:"uniqueIndex"`
	Age       int
	CompanyID *int64
	Company   *Company
	Orders    []Order `gorm:"constraint:OnDelete:CASCADE"`
	Roles     []Role  `gorm:"many2many:user_roles"`
	UpdatedAt time.Time
	DeletedAt gorm.DeletedAt
}

// newShop is a world with two companies, two roles, and the users ann, bob and
// cat, whose ids are 1 to 3. Ann has two orders and bob has one.
func newShop(t testing.TB) *world {
	t.Helper()
	w := newWorld(t)
	w.stock()
	return w
}

func (w *world) stock() {
	w.t.Helper()
	require.NoError(w.t, w.plain.AutoMigrate(&Company{}, &Role{}, &User{}, &Order{}))
	w.exec(`INSERT INTO companies (name) VALUES ('acme'), ('globex');
		INSERT INTO roles (name) VALUES ('admin'), ('guest');
		INSERT INTO users (name, email, age, company_id, updated_at) VALUES
			('ann', 'ann@example.com', 25, 1, now()), ('bob', 'bob@example.com', 35, 1, now()), ('cat', 'cat@example.com', 45, 2, now());
		INSERT INTO orders (user_id, total) VALUES (1, 10), (1, 20), (2, 30)`)
}

func rename(t testing.TB, db *gorm.DB, id int64, name string) {
	t.Helper()
	require.NoError(t, db.Model(&User{ID: id}).Update("name", name).Error)
}
