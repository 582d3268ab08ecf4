package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net/http"
	"strconv"
	"strings"

	"gorm.io/gorm"
)

var errBadRequest = errors.New("bad request")

func (s *shop) routes() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /products/{id}", withID(func(r *http.Request, id int64) (any, error) { return s.products.Get(r.Context(), id) }))
	mux.Handle("GET /orders/{id}", withID(func(r *http.Request, id int64) (any, error) { return s.orders.Get(r.Context(), id) }))
	mux.Handle("GET /categories", endpoint(func(r *http.Request) (any, error) { return s.categories.List(r.Context()) }))
	mux.Handle("GET /categories/{id}/products", withID(func(r *http.Request, id int64) (any, error) {
		return s.products.List(r.Context(), func(db *gorm.DB) *gorm.DB { return db.Where("category_id = ?", id) })
	}))
	mux.Handle("GET /bestsellers", endpoint(func(r *http.Request) (any, error) {
		top, _, err := s.bestsellers.GetOr(r.Context(), 10, []Bestseller{})
		return top, err
	}))
	mux.Handle("GET /products", endpoint(s.manyProducts))
	mux.Handle("POST /orders", endpoint(s.newOrder))
	return mux
}

// manyProducts answers /products?ids=3,1,2.
func (s *shop) manyProducts(r *http.Request) (any, error) {
	var ids []int64
	for text := range strings.SplitSeq(r.FormValue("ids"), ",") {
		id, err := parseID(text)
		if err != nil {
			return nil, err
		}
		ids = append(ids, id)
	}
	return s.products.GetMany(r.Context(), ids)
}

func (s *shop) newOrder(r *http.Request) (any, error) {
	var order Order
	if err := json.NewDecoder(r.Body).Decode(&order); err != nil || order.ID != 0 || order.Quantity < 1 {
		return nil, fmt.Errorf(`%w: an order looks like {"ProductID": 1, "Quantity": 2}`, errBadRequest)
	}
	return &order, s.place(r.Context(), &order)
}

func parseID(text string) (int64, error) {
	id, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	if err != nil {
		return 0, fmt.Errorf("%w: %q is not an id", errBadRequest, text)
	}
	return id, nil
}

func withID(answer func(*http.Request, int64) (any, error)) endpoint {
	return func(r *http.Request) (any, error) {
		id, err := parseID(r.PathValue("id"))
		if err != nil {
			return nil, err
		}
		return answer(r, id)
	}
}

// An endpoint answers in JSON.
type endpoint func(*http.Request) (any, error)

func (e endpoint) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch answer, err := e(r); {
	case err == nil:
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(answer) // fails only if the client has gone
	case errors.Is(err, errBadRequest):
		http.Error(w, err.Error(), http.StatusBadRequest)
	case errors.Is(err, gorm.ErrRecordNotFound):
		http.Error(w, err.Error(), http.StatusNotFound)
	case errors.Is(err, errSoldOut):
		http.Error(w, err.Error(), http.StatusConflict)
	default:
		log.Print(err)
		http.Error(w, "internal error", http.StatusInternalServerError)
	}
}
