package realcluster

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// An authority issues the certificates of one deployment. They share its key, so that a
// running server can change its certificate alone. A nil authority stands for no TLS.
type authority struct {
	dir  string
	key  *ecdsa.PrivateKey
	root *x509.Certificate
}

func newAuthority() (a *authority, err error) {
	a = &authority{}
	if a.key, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader); err != nil {
		return nil, err
	}
	if a.dir, err = os.MkdirTemp("", "realcluster-tls-"); err != nil {
		return nil, err
	}
	template := &x509.Certificate{Subject: pkix.Name{CommonName: "realcluster"}, KeyUsage: x509.KeyUsageCertSign, IsCA: true, BasicConstraintsValid: true}
	if a.root, err = a.sign(template, template, a.rootFile()); err != nil {
		a.close()
		return nil, err
	}
	return a, nil
}

func (a *authority) rootFile() string { return filepath.Join(a.dir, "root.pem") }

// sign writes a certificate and the key to path.
func (a *authority) sign(template, parent *x509.Certificate, path string) (*x509.Certificate, error) {
	template.NotBefore = time.Now().Add(-time.Hour)
	template.NotAfter = time.Now().Add(24 * time.Hour)
	certDER, err := x509.CreateCertificate(rand.Reader, template, parent, a.key.Public(), a.key)
	if err != nil {
		return nil, err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(a.key)
	if err != nil {
		return nil, err
	}
	certPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER})
	keyPEM := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER})
	if err := os.WriteFile(path, append(certPEM, keyPEM...), 0o600); err != nil {
		return nil, err
	}
	return x509.ParseCertificate(certDER)
}

// issue returns the file of a certificate for these names and IP addresses.
func (a *authority) issue(hosts ...string) (path string, err error) {
	template := &x509.Certificate{Subject: pkix.Name{CommonName: "server"}, KeyUsage: x509.KeyUsageDigitalSignature}
	for _, name := range hosts {
		if ip := net.ParseIP(name); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, name)
		}
	}
	path = filepath.Join(a.dir, strings.Join(hosts, ",")+".pem")
	_, err = a.sign(template, a.root, path)
	return path, err
}

// recipe returns one for a server with a certificate for hosts.
func (a *authority) recipe(hosts ...string) (recipe, error) {
	if a == nil {
		return recipe{}, nil
	}
	path, err := a.issue(hosts...)
	roots := x509.NewCertPool()
	roots.AddCert(a.root)
	return recipe{
		config: fmt.Sprintf("tls-cert-file %[1]q\ntls-key-file %[1]q\ntls-ca-cert-file %[2]q\n"+
			"tls-auth-clients no\ntls-cluster yes\ntls-replication yes\n", path, a.rootFile()),
		tls: &tls.Config{RootCAs: roots, ServerName: hosts[0], MinVersion: tls.VersionTLS12},
	}, err
}

func (a *authority) close() {
	if a != nil {
		_ = os.RemoveAll(a.dir)
	}
}
