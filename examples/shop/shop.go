package main

import (
	"context"
	"errors"
	"time"

	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/bloomsync"
	"github.com/cacheplugin/cacheplugin/repository"
)

type Category struct {
	ID   int64
	Name string
}

type Product struct {
	ID         int64
	CategoryID int64 `gorm:"index"`
	Name       string
	Cents      int64
	Stock      int64
}

type Order struct {
	ID        int64
	ProductID int64 `gorm:"index"`
	Quantity  int64
}

// A Bestseller is a line of the front page.
type Bestseller struct {
	Name string
	Sold int64
}

// stockedProducts have the ids from 1 on.
const stockedProducts = 2000

func stock(db *gorm.DB) error {
	return errors.Join(
		db.AutoMigrate(&Category{}, &Product{}, &Order{}),
		db.Exec(`INSERT INTO categories (name) SELECT 'category ' || n FROM generate_series(1, 20) n`).Error,
		db.Exec(`INSERT INTO products (category_id, name, cents, stock)
			SELECT 1 + n % 20, 'product ' || n, 100 + n, 1000 FROM generate_series(1, ?::int) n`, stockedProducts).Error,
		db.Exec(`INSERT INTO orders (product_id, quantity) SELECT 1 + n % ?, 1 + n % 7 FROM generate_series(1, 50000) n`, stockedProducts).Error,
		db.Exec(`ANALYZE`).Error,
	)
}

// defend sets what the shop asks for beyond the defaults.
func defend(config *cacheplugin.Config) {
	config.MaxLoads = 8
	config.Tables = []cacheplugin.Table{
		{Model: &Product{}, Bloom: &bloomsync.Config{}, ValidKey: cacheplugin.KeyRange(1, 1<<40)},
		{Model: &Order{}, TTL: time.Second}, // short, so that a storm sees the bestsellers expire
	}
}

type shop struct {
	categories  *repository.Repository[Category, int64]
	products    *repository.Repository[Product, int64]
	orders      *repository.Repository[Order, int64]
	bestsellers *cacheplugin.Query[int, []Bestseller]
}

func newShop(db *gorm.DB) (*shop, error) {
	var s shop
	var errs [4]error
	s.categories, errs[0] = repository.New[Category, int64](db)
	s.products, errs[1] = repository.New[Product, int64](db)
	s.orders, errs[2] = repository.New[Order, int64](db)
	s.bestsellers, errs[3] = cacheplugin.Register(db, "bestsellers", bestsellers)
	return &s, errors.Join(errs[:]...)
}

// bestsellers adds up every order, so it may be a few seconds behind them.
func bestsellers(db *gorm.DB, count int) (top []Bestseller, err error) {
	err = db.Clauses(cacheplugin.AllowStale(5 * time.Second)).Model(&Order{}).
		Select("products.name, sum(orders.quantity) AS sold").
		Joins("JOIN products ON products.id = orders.product_id").
		Group("products.id").Order("sold DESC, products.id").Limit(count).Find(&top).Error
	return top, err
}

var errSoldOut = errors.New("there is not that much in stock")

// place takes an order's quantity from the stock, or does nothing.
func (s *shop) place(ctx context.Context, order *Order) error {
	if _, err := s.products.Get(ctx, order.ProductID); err != nil {
		return err
	}
	return s.orders.Transaction(ctx, func(orders *repository.Repository[Order, int64]) error {
		taken := orders.DB().Model(&Product{}).Where("id = ? AND stock >= ?", order.ProductID, order.Quantity).
			Update("stock", gorm.Expr("stock - ?", order.Quantity))
		switch {
		case taken.Error != nil:
			return taken.Error
		case taken.RowsAffected == 0:
			return errSoldOut
		}
		return orders.Create(ctx, order)
	})
}
