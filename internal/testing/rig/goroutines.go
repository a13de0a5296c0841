package rig

import (
	"fmt"
	"reflect"
	"regexp"
	"runtime/pprof"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redisbatch/redisbatch"
)

var (
	module = regexp.QuoteMeta(reflect.TypeFor[redisbatch.Client]().PkgPath())

	// moduleFrame matches a frame of any package of the module in a goroutine profile.
	moduleFrame = regexp.MustCompile(`(?m)\t` + module + `[./_].*$`)
	// testFrame matches the frames of tests and of the packages that serve them.
	testFrame = regexp.MustCompile(`_test\.go:|\t` + module + `/(clustertest|internal/testing/\w+)\.`)
)

// Goroutines counts the goroutines that the library has started, in any of its
// packages: those whose outermost frame in this module is not test code.
// Parallel tests see one another's, and need [OwnGoroutines].
func Goroutines() int { return countGoroutines("") }

// OwnGoroutines labels the calling goroutine, and returns a func that is like
// [Goroutines] but counts only its descendants. A goroutine that a timer starts
// descends from nobody.
func OwnGoroutines(t testing.TB) func() int {
	pprof.SetGoroutineLabels(pprof.WithLabels(t.Context(), pprof.Labels("test", t.Name())))
	label := fmt.Sprintf("%q:%q", "test", t.Name())
	return func() int { return countGoroutines(label) }
}

func countGoroutines(label string) (total int) {
	var profile strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&profile, 1) // a Builder does not fail
	_, records, _ := strings.Cut(profile.String(), "\n")
	for record := range strings.SplitSeq(records, "\n\n") {
		if !strings.Contains(record, label) {
			continue
		}
		if frames := moduleFrame.FindAllString(record, -1); len(frames) > 0 && !testFrame.MatchString(frames[len(frames)-1]) {
			count, _, _ := strings.Cut(record, " ")
			n, err := strconv.Atoi(count)
			if err != nil {
				panic("the format of the goroutine profile has changed: " + record)
			}
			total += n
		}
	}
	return total
}

// eventually allows for go-redis's goroutines that sleep between dial attempts
// or reloads, and so outlive a closed client by a second or two.
func eventually(condition func() bool) bool {
	for deadline := time.Now().Add(10 * time.Second); !condition(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}
