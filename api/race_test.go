//go:build race

package api

// race lets the test read the packages as they are already compiled.
const race = true
