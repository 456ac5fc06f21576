package cluster

import (
	"context"
	"crypto/cipher"
	"net"
	"path/filepath"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	kmsv2 "k8s.io/kms/apis/v2"
)

const kmsKeyID = "1"

// kmsPlugin is one apiserver's KMS v2 plugin.
type kmsPlugin struct {
	kmsv2.UnimplementedKeyManagementServiceServer
	socket  string
	key     cipher.AEAD
	failing atomic.Bool
}

func startKMSPlugin(t T, key []byte) *kmsPlugin {
	p := &kmsPlugin{socket: filepath.Join(Dir(t), "kms"), key: aesGCM(t, key)}
	listener := Value((&net.ListenConfig{}).Listen(context.Background(), "unix", p.socket))(t)
	server := grpc.NewServer()
	kmsv2.RegisterKeyManagementServiceServer(server, p)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return p
}

func (p *kmsPlugin) failStatus() (heal func()) {
	p.failing.Store(true)
	return func() { p.failing.Store(false) }
}

func (p *kmsPlugin) Status(context.Context, *kmsv2.StatusRequest) (*kmsv2.StatusResponse, error) {
	if p.failing.Load() {
		return nil, status.Error(codes.Unavailable, "the key service does not answer")
	}
	return &kmsv2.StatusResponse{Version: "v2", Healthz: "ok", KeyId: kmsKeyID}, nil
}

func (p *kmsPlugin) Encrypt(_ context.Context, req *kmsv2.EncryptRequest) (*kmsv2.EncryptResponse, error) {
	return &kmsv2.EncryptResponse{KeyId: kmsKeyID, Ciphertext: p.key.Seal(nil, nil, req.GetPlaintext(), nil)}, nil
}

func (p *kmsPlugin) Decrypt(_ context.Context, req *kmsv2.DecryptRequest) (*kmsv2.DecryptResponse, error) {
	plaintext, err := p.key.Open(nil, nil, req.GetCiphertext(), nil)
	return &kmsv2.DecryptResponse{Plaintext: plaintext}, err
}
