# A TEST KEY. It is public, so never use it.
# A throng profile.
# name: sensor
# group: default
# expires: 2099-07-16T05:10:20Z
[profile]
format = 1
relay = 127.0.0.1:7400
relay_key = c7df28f478f7f931196ce4779bc8f8c88f3ecd55d980a860985ca3104036f770
authority = ad3c8f1e46fa95aaec325616c4c8e13fb8dc196f2d7ca5501ae4e952e97ac2df
credential = 0a500a0673656e736f72120764656661756c741a205e47dda770a565db9f6c08
credential = 65df3e72fd88cd48cffb5483c10cd3b251c647374620c3c9b0cdf0e1e70228bc
credential = a49f9d0f300238014208be0404145508a9471220ad3c8f1e46fa95aaec325616
credential = c4c8e13fb8dc196f2d7ca5501ae4e952e97ac2df1a400e4a597bb8b11333cfd6
credential = defd3ee2524cee32941c5f58d40cdb7d87c86e5f09fb46576c76f7931fcaae1a
credential = 6eb32285d73e874b3195fa3680bfcca634c9b7fba309

