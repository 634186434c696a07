// Command warren-guest is the first process of every sandbox. hostd puts it in the initramfs.
package main

import "github.com/warren-vm/warren/hostd/guest"

func main() { guest.Main() }
