// Command listtree prints a guest's file tree, without the paths that its arguments name.
package main

import (
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/warren-vm/warren/testkit/tree"
)

func main() {
	lines, err := tree.List("/", os.Args[1:]...)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(strings.Join(lines, "\n"))
}
