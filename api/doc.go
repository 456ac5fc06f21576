// Package api holds no code. Its files list what users have been shown, and its test
// fails when any of that has gone or changed with no word in CHANGELOG.md.
package api
