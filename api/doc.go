// Package api holds no code. Its files list what has been released, and its
// test fails when any of that has gone or changed.
package api
