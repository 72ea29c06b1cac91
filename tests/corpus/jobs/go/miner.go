// Workers fetch their work from the program's own HTTP server, over connections that are kept.
package main

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
)

func mine(address string, block int, into chan<- [32]byte) {
	answer, err := http.Get(fmt.Sprintf("http://%s/%d", address, block))
	if err != nil {
		panic(err)
	}
	defer answer.Body.Close()
	seed, _ := io.ReadAll(answer.Body)
	sum := sha256.Sum256(seed)
	for range 200000 {
		sum = sha256.Sum256(sum[:])
	}
	into <- sum
}

func main() {
	size, _ := strconv.Atoi(os.Args[1])
	listener, _ := net.Listen("tcp", "127.0.0.1:0")
	go http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		io.WriteString(w, r.URL.Path)
	}))
	blocks, _ := os.Create("blocks.txt")
	for block := range 500 * size {
		one, other := make(chan [32]byte), make(chan [32]byte)
		go mine(listener.Addr().String(), 2*block, one)
		go mine(listener.Addr().String(), 2*block+1, other)
		fmt.Fprintf(blocks, "%d %x %x\n", block, <-one, <-other)
	}
}
