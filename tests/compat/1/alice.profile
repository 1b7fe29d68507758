# A TEST KEY. It is public, so never use it.
# A throng profile.
# name: alice
# group: default
# expires: 2099-07-16T05:10:20Z
[profile]
format = 1
relay = 127.0.0.1:7400
relay_key = c7df28f478f7f931196ce4779bc8f8c88f3ecd55d980a860985ca3104036f770
authority = ad3c8f1e46fa95aaec325616c4c8e13fb8dc196f2d7ca5501ae4e952e97ac2df
credential = 0a450a05616c696365120764656661756c741a209f3816f3746dc18267835b3b
credential = 4d431c69450f9d8e3d0a35a7fdd887b323ec910e20d9c9adcdf0e1e70228bca4
credential = 9f9d0f300838021220ad3c8f1e46fa95aaec325616c4c8e13fb8dc196f2d7ca5
credential = 501ae4e952e97ac2df1a402613a7ebe93acc750aec9d374f7c0dc9c07f223a60
credential = 8a887520ae28df55d7e78669aa771a13a9e5efe9a7fb61ac2b70b12d9222dffb
credential = 015bb9b6b160dc1083a50c

# A secret throng key.
[key]
format = 1
type = client
secret = 62e556de46dfc589d0c8764559a37f0734153af9eddd28a35132e5d4771c9e98
