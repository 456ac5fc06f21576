package detector

// Action tells a server's users what to do. Each includes those before it.
type Action uint8

const (
	// Keep means that no server is better, even if this one looks bad: a wrong
	// verdict must never cause an outage.
	Keep Action = iota
	// Leave means that the server works, but streams should go soon.
	Leave
	// MoveReads means that reads and streams should go now. Writes may yet finish.
	MoveReads
	// FailWrites means that the server has lost its storage. Stop waiting for answers.
	FailWrites
	// CloseConns means that the server is confirmed silent, and its connections are dead.
	CloseConns
)
