package main

import (
	"fmt"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
)

const faultKeys = 300

// readOnce fills a row with what each subject gets from one read after the fault.
func (r *faultRun) readOnce(label string, tasks []task, fault func()) {
	report := r.addRow(label)
	subjects := r.connect(reading, tasks)
	defer closeAll(subjects)
	fault()
	together(subjects, func(c *subject) {
		a := c.try(faultDeadline, reading, tasks)
		report(c, "%d keys in %s", a.done+a.refused, formatTime(a.took()))
	})
}

func (r *faultRun) frozenNode() {
	r.readOnce("One node of three is frozen", r.tasks(faultKeys, 64, false), func() { check(r.cluster.Freeze(0)) })
	check(r.cluster.Resume(0))
}

func (r *faultRun) killedNode() {
	r.cluster = must(realcluster.Start(realcluster.Config{})) // the shared one could not be reset
	defer r.cluster.Close()
	r.readOnce("One node of three is killed", r.tasks(faultKeys, 64, false), func() { check(r.cluster.Stop(0)) })
}

// migratingSlot has three keys in one slot: one not yet moved, one moved, and one missing.
func (r *faultRun) migratingSlot() {
	tasks := r.tasks(faultKeys-2, 64, false)
	stays := tasks[0].key
	moved, missing := task{key: "{" + stays + "}moved", value: "moved"}, task{key: "{" + stays + "}missing"}
	r.store([]task{moved})
	r.readOnce("A migrating slot lacks one key", append(tasks, moved, missing), func() {
		check(r.cluster.BeginMigration(redisbatch.Slot(stays), (r.cluster.NodeOf(stays)+1)%3))
		check(r.cluster.MigrateKeys(moved.key))
	})
}

func (r *faultRun) cutReply() {
	report := r.addRow("The reply to a put-if-absent is cut")
	tasks := r.tasks(1, 64, true)
	for _, c := range r.connect(writing, tasks) {
		check(r.cluster.Admin(0).Del(r.ctx, tasks[0].key).Err())
		r.cluster.ResetCounts()
		c.net.CutAfterRead(r.sickAddr(), 0)
		a := c.try(faultDeadline, writingIfAbsent, tasks)
		if cuts := c.net.Cuts(r.sickAddr()); cuts != 1 {
			check(fmt.Errorf("%d replies were cut, want 1", cuts))
		}
		verdict := map[tally]string{
			{}: "Says that it failed", {done: 1}: "Says that it stored the key", {refused: 1}: "Says that the key exists",
			{unknown: 1}: "`Unknown`", {errors: 1}: "An error",
		}[a.tally]
		if sent := r.cluster.CommandCount(0, "set"); sent == 1 {
			report(c, "%s; sent once", verdict)
		} else {
			report(c, "%s; sent %d times", verdict, sent)
		}
		c.close()
	}
}
