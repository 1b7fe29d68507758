# A TEST KEY. It is public, so never use it.
# A throng profile.
# name: eve
# group: default
# expires: 2099-07-16T05:10:20Z
[profile]
format = 1
relay = 127.0.0.1:7400
relay_key = c7df28f478f7f931196ce4779bc8f8c88f3ecd55d980a860985ca3104036f770
authority = ad3c8f1e46fa95aaec325616c4c8e13fb8dc196f2d7ca5501ae4e952e97ac2df
credential = 0a430a03657665120764656661756c741a203fb912206d28e9bb4e2aa84fd575
credential = 7406d49ca5bf018dde97d1a4027e573f406620eadeaecdf0e1e70228bca49f9d
credential = 0f300838021220ad3c8f1e46fa95aaec325616c4c8e13fb8dc196f2d7ca5501a
credential = e4e952e97ac2df1a40cc667ee23ca96452241a3637781227ac2b2469148f9c79
credential = 0c43f10b1b31463aa5441e1904fd6affdf73a235a92fff31e523cb5f2f00c273
credential = 2e42cfb24896a1b001

# A secret throng key.
[key]
format = 1
type = client
secret = 28a900dd57d6a247194e02ae6bddb0cba06bb63e5d7de70215f5c0c2a25565ae
