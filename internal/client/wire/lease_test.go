package wire

import (
	"bytes"
	"reflect"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/cbor"
	"k8s.io/apimachinery/pkg/runtime/serializer/json"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
)

func TestALeaseReadsAsTheTypedOneWasWritten(t *testing.T) {
	if ours, theirs := reflect.TypeFor[LeaseSpec]().NumField(), reflect.TypeFor[coordinationv1.LeaseSpec]().NumField(); ours != theirs {
		t.Errorf("LeaseSpec has %d fields of %d", ours, theirs)
	}
	meta := metav1.ObjectMeta{Name: "l", UID: "u", ResourceVersion: "7", Labels: map[string]string{"a": "b"}}
	acquired, renewed := metav1.NewMicroTime(time.UnixMicro(1e15+1)), metav1.NewMicroTime(time.UnixMicro(1e15+2))
	for want, spec := range map[LeaseSpec]coordinationv1.LeaseSpec{
		{}: {},
		{"me", 15, acquired, renewed, 300, "OldestEmulationVersion", "you"}: {
			HolderIdentity: new("me"), LeaseDurationSeconds: new(int32(15)), AcquireTime: &acquired, RenewTime: &renewed,
			LeaseTransitions: new(int32(300)), Strategy: new(coordinationv1.OldestEmulationVersion), PreferredHolder: new("you"),
		},
	} {
		for contentType, encoder := range map[string]runtime.Encoder{
			runtime.ContentTypeJSON:     json.NewSerializerWithOptions(nil, nil, nil, json.SerializerOptions{}),
			runtime.ContentTypeProtobuf: protobuf.NewSerializer(nil, nil),
			runtime.ContentTypeCBOR:     cbor.NewSerializer(nil, nil),
		} {
			var data bytes.Buffer
			if err := encoder.Encode(&coordinationv1.Lease{ObjectMeta: meta, Spec: spec}, &data); err != nil {
				t.Fatal(err)
			}
			var got Lease
			if err := For(contentType).Decode(data.Bytes(), &got); err != nil || !equality.Semantic.DeepEqual(got, Lease{meta, want}) {
				t.Errorf("%s: got %+v, %v", contentType, got, err)
			}
		}
	}
}
