package cache

import (
	"archive/zip"
	"bytes"
	"encoding/json"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// These are the releases that introduced each format of entries, and the last release.
const formatOne, formatTwo, lastRelease = "9463b22", "18e55d5", "8391abf"

var withReleases = flag.Bool("cache.releases", false, "build earlier releases from git, and run them beside this one")

// buildReleased builds testdata/released against a release.
func buildReleased(t *testing.T, commit string) (binary string) {
	archive, err := exec.Command("git", "-C", "..", "archive", "--format=zip", commit).Output()
	require.NoError(t, err, "it needs a git clone with the release in it")
	files, err := zip.NewReader(bytes.NewReader(archive), int64(len(archive)))
	require.NoError(t, err)
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, files))
	require.NoError(t, os.CopyFS(filepath.Join(dir, "released"), os.DirFS("testdata/released")))

	// Today's dependencies are already downloaded and compiled.
	for _, name := range []string{"go.mod", "go.sum"} {
		data, err := os.ReadFile(filepath.Join("..", name))
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
	}
	binary = filepath.Join(dir, "released.exe")
	build := exec.Command("go", "build", "-ldflags=-s -w", "-o", binary, "./released")
	build.Dir = dir
	output, err := build.CombinedOutput()
	require.NoError(t, err, "%s", output)
	return binary
}

// A released is a running process of an earlier release. See its source for the messages.
type released struct {
	w   *world
	in  *json.Encoder
	out *json.Decoder
}

type message struct {
	Op   string
	Keys []string
	Rows map[string][]byte
}

func (w *world) startReleased(binary string) *released {
	cmd := exec.CommandContext(w.t.Context(), binary, w.cluster.Addrs()...)
	cmd.Stderr = os.Stderr
	in, err := cmd.StdinPipe()
	require.NoError(w.t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(w.t, err)
	require.NoError(w.t, cmd.Start())
	w.t.Cleanup(func() { _ = cmd.Wait() }) // the context has killed it
	return &released{w, json.NewEncoder(in), json.NewDecoder(out)}
}

// call serves the process's loads from the world, and runs duringLoad in each.
func (p *released) call(op string, duringLoad func(), keys ...string) map[string]string {
	t := p.w.t
	for next := (message{Op: op, Keys: keys}); ; {
		var got message
		require.NoError(t, p.in.Encode(next))
		require.NoError(t, p.out.Decode(&got))
		if got.Op == "done" {
			values := map[string]string{}
			for key, value := range got.Rows {
				values[key] = string(value)
			}
			return values
		}
		rows, _ := p.w.load(t.Context(), got.Keys)
		next = message{Op: "rows", Rows: map[string][]byte{}}
		for key, row := range rows {
			next.Rows[key] = []byte(row)
		}
		if duringLoad != nil {
			duringLoad()
		}
	}
}

func TestAReleasedProcessSharesKeysWithANewOne(t *testing.T) {
	if !*withReleases {
		t.Skip("it needs -cache.releases")
	}
	t.Parallel()
	for _, commit := range []string{formatOne, formatTwo, lastRelease} {
		t.Run(commit, func(t *testing.T) { testMixedFleet(t, newWorld(t, rig.Open, rig.SharedReal(t)), commit) })
	}
}

func testMixedFleet(t *testing.T, w *world, commit string) {
	old := w.startReleased(buildReleased(t, commit))
	c, stamping := w.cache(keepAbsences), w.cache(keepAbsences, refreshAfter(time.Minute))
	keys, rows := []string{"plain", "escaped", "absent"}, map[string]string{"plain": valueOf("plain"), "escaped": goldenStamp}
	w.write("escaped", goldenStamp)
	w.write("absent", "")
	loads := func() int { return len(w.takeLoads()) }

	// With the released options, each reads what the other stored.
	old.call("get", nil, keys...)
	assert.Equal(t, rows, w.get(c, keys...))
	assert.Equal(t, rows, w.get(stamping, keys...))
	require.NoError(t, c.Refresh(t.Context(), keys))
	assert.Equal(t, rows, old.call("get", nil, keys...))
	assert.Equal(t, 2, loads())

	// A stamped entry is one miss for a process of the first format, and then both hit.
	require.NoError(t, stamping.Refresh(t.Context(), keys))
	for range 3 {
		assert.Equal(t, rows, old.call("get", nil, keys...))
		assert.Equal(t, rows, w.get(stamping, keys...))
		time.Sleep(20 * time.Millisecond)
	}
	assert.Equal(t, map[string]int{formatOne: 2, formatTwo: 1, lastRelease: 1}[commit], loads())

	if commit != formatOne { // its stamps are read, and so is the value inside the lease of its reload
		w.write("plain", "reloaded")
		old.call("refresh", func() { assert.Equal(t, rows, w.get(c, keys...)) }, keys...)
		assert.Equal(t, stampPrefix, w.stored("plain")[:len(stampPrefix)])
		rows["plain"] = "reloaded"
		assert.Equal(t, rows, w.get(c, keys...))
		old.call("refresh", func() { require.NoError(t, c.Invalidate(t.Context(), "plain")) }, "plain")
		assert.Empty(t, w.stored("plain"))
		assert.Equal(t, 2, loads())
	}

	// The new process waits on the released one's lease, and can cancel it.
	var waiter <-chan answer
	old.call("get", func() {
		waiter = start(t.Context(), c, "a")
		w.await(func() bool { return c.Stats().Waits == 1 })
	}, "a")
	assert.Equal(t, answer{values: valuesOf("a")}, <-waiter)
	old.call("get", func() { require.NoError(t, c.Invalidate(t.Context(), "b")) }, "b")
	assert.Empty(t, w.stored("b"))
	assert.Equal(t, 2, loads())

	// The released process waits on a new one's lease.
	s := w.stall()
	holder := start(t.Context(), w.cache(loading(s.load)), "c")
	<-s.reached
	time.AfterFunc(100*time.Millisecond, s.resume)
	assert.Equal(t, valuesOf("c"), old.call("get", nil, "c"))
	require.NoError(t, (<-holder).err)
	assert.Equal(t, 1, loads())

	// Its Invalidate cancels a new process's load and reload. With the first format it
	// takes the lease of a reload for a miss, which cancels that too.
	for _, tc := range [][2]string{{"invalidate", "cold"}, {"invalidate", "c"}, {"get", "c"}} {
		op, key := tc[0], tc[1]
		if op == "get" && commit != formatOne {
			continue
		}
		s, done := w.stall(), make(chan error)
		reloading := w.cache(loading(s.load))
		w.write(key, "stale")
		go func() { done <- reloading.Refresh(t.Context(), []string{key}) }()
		<-s.reached
		w.write(key, "fresh")
		old.call(op, nil, key)
		s.resume()
		require.NoError(t, <-done)
		assert.Equal(t, "fresh", old.call("get", nil, key)[key])
	}
	assert.Empty(t, w.absorbedErrors())
}
