package imageref

import "testing"

func TestOnlyAmazonsNamesLeadToAnAPI(t *testing.T) {
	for registry, want := range map[string]ECR{
		"123456789012.dkr.ecr.eu-west-1.amazonaws.com":          {"eu-west-1", "api.ecr.eu-west-1.amazonaws.com"},
		"123456789012.dkr.ecr-fips.us-gov-west-1.amazonaws.com": {"us-gov-west-1", "api.ecr-fips.us-gov-west-1.amazonaws.com"},
		"123456789012.dkr.ecr.cn-north-1.amazonaws.com.cn":      {"cn-north-1", "api.ecr.cn-north-1.amazonaws.com.cn"},
		"123456789012.dkr-ecr.us-east-2.on.aws":                 {"us-east-2", "ecr.us-east-2.api.aws"},
		"123456789012.dkr.ecr.eu-west-1.amazonaws.com.example":  {},
		"123456789012.dkr.ecr.eu-west-1.amazonaws.com:8443":     {},
		"123456789012.dkr.ecr.s3-us-west-2.amazonaws.com":       {},
		"a.123456789012.dkr.ecr.eu-west-1.amazonaws.com":        {},
		"public.ecr.aws": {},
	} {
		if got, ok := ParseECR(registry); got != want || ok != (want != ECR{}) {
			t.Errorf("%s gives %+v, %v", registry, got, ok)
		}
	}
}
