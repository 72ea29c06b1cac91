// Counts to nine in files, in a process that makes its system calls itself.
package main

import (
	"fmt"
	"os"
	"time"
)

func add(path, text string) {
	file, _ := os.OpenFile(path, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644)
	file.WriteString(text)
	file.Close()
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func main() {
	add("starts", "x")
	add("count", "")
	add("last--1", "x")
	for step := 0; step < 9; step++ {
		count, _ := os.ReadFile("count")
		check(os.WriteFile("count", append(count, 'x'), 0o644))
		check(os.Mkdir(fmt.Sprint("step-", step), 0o755))
		check(os.Rename(fmt.Sprint("last-", step-1), fmt.Sprint("last-", step)))
		add("log", fmt.Sprintln(step))
		if step == 2 || step == 5 {
			add(fmt.Sprint("paused-", step/3), "")
			for !exists(fmt.Sprint("go-", step/3)) && !exists("go") {
				time.Sleep(10 * time.Millisecond)
			}
		}
	}
	count, _ := os.ReadFile("count")
	fmt.Println(len(count))
}
