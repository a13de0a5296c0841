package callback

import (
	"io"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestHoweverACallbackEndsItsCallerIsTold(t *testing.T) {
	for name, tt := range map[string]struct {
		f    func() error
		want error
		text string
	}{
		"nil":        {f: func() error { return nil }},
		"error":      {func() error { return io.EOF }, io.EOF, "EOF"},
		"panic":      {func() error { panic("oh no") }, ErrPanic, "oh no"},
		"its origin": {func() error { panic(1) }, ErrPanic, "callback_test.go"},
		"Goexit":     {func() error { runtime.Goexit(); return nil }, ErrPanic, "ended its goroutine"},
	} {
		t.Run(name, func(t *testing.T) {
			err := Isolate(tt.f)
			assert.ErrorIs(t, err, tt.want)
			if tt.want != nil {
				assert.ErrorContains(t, err, tt.text)
			}
			if name != "Goexit" {
				assert.ErrorIs(t, Protect(tt.f), tt.want)
			}
		})
	}
}

func TestACallbackThatReturnsCostsNoAllocation(t *testing.T) {
	calls := 0
	assert.Zero(t, testing.AllocsPerRun(10, func() {
		_ = Protect(func() error { calls++; return nil })
	}))
}
