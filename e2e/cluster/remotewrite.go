package cluster

import (
	"bytes"
	"encoding/binary"
	"io"
	"maps"
	"math"
	"net/http"
	"slices"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
)

// Stale is the value by which Prometheus marks the end of a series.
var Stale = math.Float64frombits(0x7ff0000000000002)

// Write stores series by the remote-write protocol. None may begin before the end of those that were written earlier.
// The message is encoded here, since Prometheus's own package would bring all of its dependencies.
func (p *Prometheus) Write(t T, all []Series) {
	t.Helper()
	var message []byte
	for _, s := range all {
		var series []byte
		for _, name := range slices.Sorted(maps.Keys(s.Labels)) {
			series = appendField(series, 1, appendField(appendField(nil, 1, []byte(name)), 2, []byte(s.Labels[name])))
		}
		for _, at := range slices.SortedFunc(maps.Keys(s.Values), time.Time.Compare) {
			sample := protowire.AppendFixed64(protowire.AppendTag(nil, 1, protowire.Fixed64Type), math.Float64bits(s.Values[at]))
			sample = protowire.AppendVarint(protowire.AppendTag(sample, 2, protowire.VarintType), uint64(at.UnixMilli()))
			series = appendField(series, 2, sample)
		}
		message = appendField(message, 1, series)
	}
	req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://"+p.address+"/api/v1/write", bytes.NewReader(snappyLiteral(message)))
	Must(t, err)
	req.Header.Set("Content-Type", "application/x-protobuf")
	req.Header.Set("Content-Encoding", "snappy")
	resp, err := http.DefaultClient.Do(req)
	Must(t, err)
	defer resp.Body.Close()
	Must(t, Expect(resp.StatusCode == http.StatusNoContent, "remote write: %s %s", resp.Status, Value(io.ReadAll(resp.Body))(t)))
}

func appendField(message []byte, number protowire.Number, value []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(message, number, protowire.BytesType), value)
}

// snappyLiteral returns a Snappy block that holds the data uncompressed.
func snappyLiteral(data []byte) []byte {
	const literalWithFourByteLength = 63 << 2
	block := append(binary.AppendUvarint(nil, uint64(len(data))), literalWithFourByteLength)
	return append(binary.LittleEndian.AppendUint32(block, uint32(len(data)-1)), data...)
}
