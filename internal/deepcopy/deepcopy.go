// Package deepcopy copies a decoded value, where that gives exactly what decoding it
// again would.
//
// A type is flat if assigning it copies all that can change. Of other types, only what
// encoding/json has built by itself is known: a tree, whose unexported fields are zero
// and whose interfaces hold only its own maps, slices and scalars. A method or a codec
// of the user's may build a cycle, or point to a value that is compared by its address.
package deepcopy

import (
	"encoding"
	"encoding/json"
	"maps"
	"reflect"
	"time"

	jsonv2 "github.com/go-json-experiment/json"
)

var timeType = reflect.TypeFor[time.Time]()

// A Copier copies values of type V. It is safe for concurrent use.
type Copier[V any] struct{ plan *plan }

// New returns the Copier for V, or nil if a copy might not be exact. fromJSON says
// that the values come from encoding/json, or from a decoder with the same answers.
func New[V any](fromJSON bool) *Copier[V] {
	p := planner{plans: map[reflect.Type]*plan{}}
	root := p.planFor(reflect.TypeFor[V]())
	if root != nil && (p.unknown || !fromJSON) {
		return nil
	}
	return &Copier[V]{root}
}

// Copy sets *dst to a copy of *src, with which it shares nothing that can change.
func (c *Copier[V]) Copy(dst, src *V) {
	*dst = *src
	if c.plan != nil {
		c.plan.detach(reflect.ValueOf(dst).Elem(), reflect.ValueOf(src).Elem())
	}
}

// Size estimates the bytes of heap that *v refers to, without its own.
func (c *Copier[V]) Size(v *V) int { return size(reflect.ValueOf(v).Elem()) }

// A plan says which parts of a type are not flat. A flat type's is nil.
type plan struct {
	fields []*plan
	elem   *plan
}

type planner struct {
	plans   map[reflect.Type]*plan
	unknown bool
}

func isFlat(t reflect.Type) bool {
	switch t.Kind() {
	case reflect.Struct:
		for f := range t.Fields() {
			if !isFlat(f.Type) {
				return t.ConvertibleTo(timeType) // Its Location never changes.
			}
		}
		return true
	case reflect.Array:
		return isFlat(t.Elem())
	}
	return t.Kind() <= reflect.Complex128 || t.Kind() == reflect.String
}

func (p *planner) planFor(t reflect.Type) *plan {
	if known := p.plans[t]; known != nil || isFlat(t) {
		return known
	}
	made := new(plan)
	p.plans[t] = made
	switch reflect.New(t).Interface().(type) {
	case json.Unmarshaler, encoding.TextUnmarshaler, jsonv2.UnmarshalerFrom: // Go 1.27 calls the last too.
		// A slice of flat elements, such as a json.RawMessage, has no room for surprises.
		p.unknown = p.unknown || t.Kind() != reflect.Slice || !isFlat(t.Elem())
	}
	switch t.Kind() {
	case reflect.Struct:
		made.fields = make([]*plan, t.NumField())
		for f := range t.Fields() {
			if f.IsExported() || (f.Anonymous && f.Type.Kind() == reflect.Struct) {
				made.fields[f.Index[0]] = p.planFor(f.Type)
			}
		}
	case reflect.Interface:
		made.elem = &plan{elem: made} // This serves for both []any and map[string]any.
	case reflect.Map:
		p.unknown = p.unknown || !isFlat(t.Key())
		fallthrough
	case reflect.Pointer, reflect.Array, reflect.Slice:
		made.elem = p.planFor(t.Elem())
	}
	return made
}

// detach gives dst, which has been assigned src, its own copy of what they share.
func (p *plan) detach(dst, src reflect.Value) {
	if p == nil {
		return
	}
	switch kind := src.Kind(); {
	case kind == reflect.Struct:
		for i, field := range p.fields {
			if field != nil {
				field.detach(dst.Field(i), src.Field(i))
			}
		}
	case kind == reflect.Array:
		for i := 0; p.elem != nil && i < src.Len(); i++ {
			p.elem.detach(dst.Index(i), src.Index(i))
		}
	case src.IsZero():
	case kind == reflect.Pointer:
		dst.Set(p.elem.clone(src.Elem()).Addr())
	case kind == reflect.Interface:
		if held := src.Elem(); held.Kind() == reflect.Map || held.Kind() == reflect.Slice {
			dst.Set(p.elem.clone(held))
		}
	case kind == reflect.Map:
		dst.Set(p.cloneMap(src))
	case src.Len() == 0:
		dst.SetCap(0)
	default:
		dst.SetZero()
		dst.Grow(src.Len()) // Unlike MakeSlice, this allocates no header.
		dst.SetLen(src.Len())
		reflect.Copy(dst, src)
		for i := 0; p.elem != nil && i < src.Len(); i++ {
			p.elem.detach(dst.Index(i), src.Index(i))
		}
	}
}

func (p *plan) clone(src reflect.Value) reflect.Value {
	dst := reflect.New(src.Type()).Elem()
	dst.Set(src)
	p.detach(dst, src)
	return dst
}

func (p *plan) cloneMap(src reflect.Value) reflect.Value {
	if m, ok := reflect.TypeAssert[map[string]string](src); ok { // The commonest is thrice as fast so.
		return reflect.ValueOf(maps.Clone(m))
	}
	dst := reflect.MakeMapWithSize(src.Type(), src.Len())
	for key, value := range src.Seq2() {
		if p.elem != nil {
			value = p.elem.clone(value)
		}
		dst.SetMapIndex(key, value)
	}
	return dst
}

func size(v reflect.Value) (n int) {
	switch v.Kind() {
	case reflect.String:
		return allocated(v.Len())
	case reflect.Pointer, reflect.Interface:
		// The local zone is large, and all times share it.
		if !v.IsNil() && (v.Kind() == reflect.Interface || v.Pointer() != reflect.ValueOf(time.Local).Pointer()) {
			return allocated(int(v.Elem().Type().Size())) + size(v.Elem())
		}
	case reflect.Struct:
		for i := range v.NumField() {
			n += size(v.Field(i))
		}
	case reflect.Slice:
		n = allocated(v.Cap() * int(v.Type().Elem().Size()))
		fallthrough
	case reflect.Array:
		for i := 0; v.Type().Elem().Kind() > reflect.Complex128 && i < v.Len(); i++ {
			n += size(v.Index(i))
		}
	case reflect.Map:
		if v.IsNil() {
			return 0
		}
		// A map has a header, and 8 slots or more unless it is empty,
		// and doubles when 7/8 are full.
		n = 48 + allocated(max(8*min(v.Len(), 1), v.Len()*16/7)*int(1+v.Type().Key().Size()+v.Type().Elem().Size()))
		for key, value := range v.Seq2() {
			n += size(key) + size(value)
		}
	}
	return n
}

// allocated returns about what n bytes keep alive. The smallest share blocks of 16.
func allocated(n int) int { return (n + n/8 + 15) &^ 15 }
