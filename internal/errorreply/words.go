package errorreply

import "strings"

// serverWords are those of which servers, proxies and Lua make their errors, in lower case. A
// word that is missing here makes an error less clear, and never less safe.
var serverWords = setOf(`
	err ask busy busygroup busykey clusterdown crossslot denied execabort invalidobj loading masterdown misconf moved noauth
	nogroup noperm noproto noreplicas noscript notbusy oom readonly redirect tryagain unkillable wrongpass wrongtype

	a about after against all already also an and another any are as at be because been before between both but by can
	cannot could did do does doesn don during each either else for from had has have if in inside instead into is isn it its may
	more most must near need needs no non none nor not of on one only or other otherwise out over please s same should some such
	t than that the then there these this to too two under up use used using was were when where which while who with within
	without would you your zero

	accept accepted access accessed accessing acl allow allowed argument arguments args arithmetic array attempt attempted auth
	authenticated authentication background bad beginning bit bitfield block boolean broken bulk byte bytes call called calling
	changed channel channels character check client clients close closed cluster command commands compare compatible compiling
	concatenate condition config configuration configured connection connections consumer convert correct corrupt corrupted count create
	cursor data database dataset db decode decrement default delimiter destination details deterministic differ different disabled discarded
	disk down duplicate element elements empty enabled encode end engine enough eof equal error errors eval evalsha exceed exceeded
	exceeds exec executing execution exist existing exists expected expire failed failure field fields find finished flag flags float
	format found function get given global good greater group hash hello holding host hyperloglog id incompatible increment index
	infinity instance integer integers internal invalid item items json key keys kill killed kind large latitude least length less
	lib limit line link list literal local logs long longitude loopback loop lua malformed mandatory many master match matching max
	maximum maxmemory member members memory min minimum missing mode modify multi multiple name nan negative nested new nil node
	nonexistent null number numbers numkeys nx object offset open operation option options overflow pair parameter parse password pattern
	perform permission permissions persist pipe position positive previous primary produce protected proto protocol provided raised range rdb
	reached read redis refused rehashing remove replica replicas reply report request requested required requires reset resp
	resulting return run running save score script scripts select sentinel serve served server set shebang short shutdown size slave
	slot slots small smaller snapshots source specified specify stack stale start stop stream string strings subcommand support
	supported sure symbol syntax table target time timed timeout token traceback transaction try type types unable unauthenticated
	unbalanced unexpected unfinished unit unknown unsupported upstream upvalue user user_script username valid valkey value values
	variable version wait write writes wrong xadd xgroup xx gt lt
	contain names newlines spaces special characters
	bylex byscore checksum combination converted double first got input len like maxlen minid needed note objects payload radius
	rank results scores second serialise single something specification supports top vector weight zset`)

// quotedWords are those that servers and Lua put in quotes.
var quotedWords = setOf(`maxmemory eof end then do no`)

func setOf(words string) map[string]bool {
	set := map[string]bool{}
	for word := range strings.FieldsSeq(words) {
		set[word] = true
	}
	return set
}
