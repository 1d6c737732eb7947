"""The contract that ships with shardmill, and one more test that needs this suite's S3 server."""

from shardmill import plugin
from support import convert, s3, verify


class ReaderContract(plugin.ReaderContract):
    def test_files_are_read_from_a_bucket(self, folder, out, bucket):
        self.expect(convert(s3.upload(folder, f"{bucket}/in"), out, reader=self.reader), range(3))
        assert verify(out) == []
