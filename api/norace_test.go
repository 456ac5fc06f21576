//go:build !race

package api

const race = false
