package main

import (
	"fmt"
	"os"
)

// cpuTime is the machine's CPU time so far, in ticks. Stolen time is what the
// host of a virtual machine gave to others.
type cpuTime struct{ total, idle, stolen float64 }

// readCPU returns zero if the kernel does not say.
func readCPU() cpuTime {
	text, err := os.ReadFile("/proc/stat")
	var user, nice, system, idle, waiting, irq, softIRQ, stolen float64
	if err == nil {
		_, err = fmt.Sscanf(string(text), "cpu %f %f %f %f %f %f %f %f", &user, &nice, &system, &idle, &waiting, &irq, &softIRQ, &stolen)
	}
	if err != nil {
		return cpuTime{}
	}
	return cpuTime{user + nice + system + idle + waiting + irq + softIRQ + stolen, idle + waiting, stolen}
}

// since returns a line on how busy the machine was, or nothing if that is unknown.
func (c cpuTime) since(before cpuTime) string {
	total := c.total - before.total
	if total <= 0 {
		return ""
	}
	busy, stolen := 1-(c.idle-before.idle)/total, (c.stolen-before.stolen)/total
	line := fmt.Sprintf("    The cores were %.0f%% busy.", 100*busy)
	if stolen >= 0.02 {
		line += fmt.Sprintf(" This machine's host withheld %.0f%% of their time.", 100*stolen)
	}
	if busy >= 0.85 || stolen >= 0.02 {
		line += " The figures measure the machine as much as the balancers."
	}
	return line + "\n"
}
