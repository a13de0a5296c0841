package main

import (
	"fmt"
	"time"
)

// A rowShape is a type of row: how to make one, and a quick check that one is whole.
type rowShape[V any] struct {
	make func(id int) V
	is   func(id int, row V) bool
}

// A customer is about 400 bytes of JSON, with a time, a slice, a map and a pointer.
type customer struct {
	ID      int               `json:"id"`
	Name    string            `json:"name"`
	Email   string            `json:"email"`
	Bio     string            `json:"bio"`
	Banned  bool              `json:"banned"`
	Balance float64           `json:"balance"`
	Created time.Time         `json:"created"`
	Roles   []string          `json:"roles"`
	Labels  map[string]string `json:"labels"`
	Address *address          `json:"address,omitempty"`
}

type address struct {
	Street string `json:"street"`
	City   string `json:"city"`
	Zip    string `json:"zip"`
}

var customers = rowShape[customer]{
	func(id int) customer {
		return customer{
			ID: id, Name: fmt.Sprint("Customer Number ", id), Email: fmt.Sprintf("customer.%d@example.com", id),
			Bio:     fmt.Sprintf("Has ordered %d times, mostly books and tea, and likes parcels left at the door.", id),
			Balance: float64(id) * 1.25, Created: time.Unix(1e9+int64(id), 0).UTC(), Roles: []string{"buyer", "reviewer", "member"},
			Labels:  map[string]string{"locale": "en-GB", "plan": "gold", "cohort": fmt.Sprint("c", id)},
			Address: &address{fmt.Sprint(id, " Station Road"), "Cambridge", fmt.Sprint("CB", id)},
		}
	},
	func(id int, c customer) bool { return c.ID == id && len(c.Labels) == 3 && c.Address != nil },
}

// A price is small and flat.
type price struct {
	ID       int    `json:"id"`
	Cents    int64  `json:"cents"`
	Currency string `json:"currency"`
}

var prices = rowShape[price]{
	func(id int) price { return price{id, int64(id) * 199, "EUR"} },
	func(id int, p price) bool { return p.ID == id && p.Currency == "EUR" },
}

// An order is long, with a list of 200 structs.
type order struct {
	ID    int     `json:"id"`
	Lines []price `json:"lines"`
}

var orders = rowShape[order]{
	func(id int) order {
		o := order{ID: id}
		for line := range 200 {
			o.Lines = append(o.Lines, prices.make(id+line))
		}
		return o
	},
	func(id int, o order) bool { return o.ID == id && len(o.Lines) == 200 },
}

// A document has no schema.
var documents = rowShape[map[string]any]{
	func(id int) map[string]any {
		c := customers.make(id)
		return map[string]any{
			"id": float64(id), "name": c.Name, "bio": c.Bio, "banned": false, "roles": []any{"buyer", "member"},
			"address": map[string]any{"street": c.Address.Street, "zip": c.Address.Zip},
		}
	},
	func(id int, d map[string]any) bool { return d["id"] == float64(id) && len(d) == 6 },
}
