// Checks checkpoints and proofs with Go's own transparency-log packages.
// Usage: main VERIFIER_KEY, with one JSON claim a line on stdin. It answers each with "ok" or the cause.
package main

import (
	"encoding/json"
	"fmt"
	"io"
	"log"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

// A claim says that Checkpoint's tree has Entry at Index.
type claim struct {
	Checkpoint string
	Entry      string
	Index      int64
	Proof      []tlog.Hash
}

// tlog.ParseTree reads only Go's own origin line.
func open(text string, key note.Verifier) (tree tlog.Tree, err error) {
	opened, err := note.Open([]byte(text), note.VerifierList(key))
	if err != nil {
		return tree, err
	}
	lines := strings.Split(opened.Text, "\n")
	if len(lines) != 4 || lines[0] != key.Name() {
		return tree, fmt.Errorf("not a checkpoint of %s", key.Name())
	}
	if tree.N, err = strconv.ParseInt(lines[1], 10, 64); err != nil {
		return tree, err
	}
	tree.Hash, err = tlog.ParseHash(lines[2])
	return tree, err
}

func check(c claim, key note.Verifier) error {
	tree, err := open(c.Checkpoint, key)
	if err != nil {
		return err
	}
	return tlog.CheckRecord(c.Proof, tree.N, tree.Hash, c.Index, tlog.RecordHash([]byte(c.Entry)))
}

func main() {
	key, err := note.NewVerifier(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	claims := json.NewDecoder(os.Stdin)
	for {
		var c claim
		if err := claims.Decode(&c); err == io.EOF {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		if err := check(c, key); err != nil {
			fmt.Println(err)
		} else {
			fmt.Println("ok")
		}
	}
}
